"""The papers' loops on plain `transformers`, each for one step. They use its fastest attention."""

import contextlib
import functools
import hashlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import cases
import scipy.optimize
import torch
import transformers
from torch import Tensor


def load(case: Any) -> Any:
    loader, dtype = transformers.AutoModelForCausalLM, getattr(torch, case.dtype)
    return loader.from_pretrained(case.model, dtype=dtype, device_map=case.device).requires_grad_(
        False
    )


def embedded(model: Any, tokens: Any) -> Tensor:
    return model.get_input_embeddings()(torch.tensor([tokens], device=model.device))


def next_logits(model: Any, embeddings: Tensor) -> Tensor:
    return model(inputs_embeds=embeddings, use_cache=False).logits[:, -1].float()


@contextlib.contextmanager
def attending(model: Any, implementation: str) -> Iterator[None]:
    usual, model.config._attn_implementation = model.config._attn_implementation, implementation
    try:
        yield
    finally:
        model.config._attn_implementation = usual


def _blocks(model: Any) -> Any:
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


def grad_ellm(model: Any, case: Any) -> Tensor:
    blocks, heads = _blocks(model), model.config.num_attention_heads
    found: list[list[Tensor]] = []
    with contextlib.ExitStack() as hooks:
        for block in blocks[-math.ceil(len(blocks) / 2) :]:
            found.append(own := list[Tensor]())
            attn = block.attn if hasattr(block, "attn") else block.self_attn
            names = (
                ["c_attn", "c_proj"] if hasattr(attn, "c_attn") else [f"{x}_proj" for x in "qkvo"]
            )
            *inputs, output = (getattr(attn, name) for name in names)

            def keep(
                _: Any, __: Any, x: Tensor, own: Any = own, parts: int = 3 // len(inputs)
            ) -> None:
                own.extend(x[0].detach().float().chunk(parts, dim=-1))

            for projection in inputs:
                hooks.enter_context(projection.register_forward_hook(keep))
            hooks.enter_context(
                output.register_forward_pre_hook(lambda _, x, o=own: o.append(x[0]))
            )
        logit = next_logits(model, embedded(model, case.tokens[:-1]).requires_grad_())[
            0, case.tokens[-1]
        ]
    total: Any = 0
    for (q, k, v, _), w in zip(
        found, torch.autograd.grad(logit, [x[3] for x in found]), strict=True
    ):
        size, repeats = q.shape[1] // heads, q.shape[1] // k.shape[1]
        k, v = (x.unflatten(1, (-1, size)).repeat_interleave(repeats, 1).flatten(1) for x in (k, v))
        cosine = torch.cosine_similarity(q[-1:], k)
        total += (
            (cosine - cosine.min()) / (cosine.max() - cosine.min()) * (v @ w[0, -1].float())
        ).relu()
    return total


@torch.no_grad()
def pi_soft(model: Any, case: Any) -> list[float]:
    """The masks are drawn as mechattr draws them, so that the curves can be compared."""
    x, scores = (
        embedded(model, case.tokens[:-1]),
        cases.token_scores(len(case.tokens))[:-1].double(),
    )
    scores = ((scores - scores.min()) / (scores.max() - scores.min())).clamp(min=1e-12)
    clean = next_logits(model, x).softmax(-1).sqrt()

    def distance(embeddings: Tensor) -> float:
        return float((next_logits(model, embeddings).softmax(-1).sqrt() - clean).norm())

    @functools.cache
    def uniforms(removes: bool, draw: int) -> Tensor:
        digest = hashlib.sha256(repr(("soft", 0, removes, 0, draw)).encode()).digest()
        rng = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        return torch.rand(x.shape[1:], generator=rng).to(x.device)

    d0, curve = distance(x * 0), []
    for removes, step in itertools.product([True, False], range(1, 20)):
        power = scipy.optimize.brentq(lambda a, pi=step / 20: (scores**a).mean() - pi, 1e-6, 1e4)
        keep = (1 - scores**power if removes else scores**power).float()[:, None].to(x.device)
        mean = (
            sum(distance(x * (uniforms(removes, i) < keep)) for i in range(case.draws)) / case.draws
        )
        curve.append(mean / d0 if removes else max(0, 1 - mean / d0))
    return curve


def pi_soft_fixed(model: Any, case: Any) -> list[float]:
    """Each head's pattern is computed in the first pass, the clean one, and then reused."""
    patterns: dict[Any, Tensor] = {}

    def routed(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        repeats = q.shape[1] // k.shape[1]
        if module not in patterns:
            scores = q @ k.repeat_interleave(repeats, 1).mT / q.shape[-1] ** 0.5
            patterns[module] = (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1)
        return (patterns[module] @ v.repeat_interleave(repeats, 1)).transpose(1, 2), None

    transformers.AttentionInterface.register("routed", routed)
    with attending(model, "routed"):
        return pi_soft(model, case)


@torch.no_grad()
def cage(model: Any, case: Any) -> list[float]:
    """A pass for each pair of an output sentence and an earlier one."""
    runs, drops = list(itertools.pairwise(case.cuts)), []
    eos = transformers.AutoTokenizer.from_pretrained(case.model).eos_token_id

    def log_prob(tokens: list[int], first: int) -> float:
        ids = torch.tensor(tokens, device=model.device)
        log_p = (
            model(ids[None, :-1], use_cache=False).logits[0, first - 1 :].float().log_softmax(-1)
        )
        return float(log_p.gather(1, ids[first:, None]).sum())

    for index, (first, stop) in enumerate(runs):
        if first >= case.n_prompt:
            own, clean = case.tokens[:stop], log_prob(case.tokens[:stop], first)
            drops += [
                clean - log_prob(own[:a] + [eos] * (b - a) + own[b:], first)
                for a, b in runs[:index]
            ]
    return drops


@torch.no_grad()
def patchscopes(model: Any, case: Any) -> Tensor:
    """One layer, with a key-value cache. The source's pass, which all layers share, is left out."""
    ids, block = (
        torch.tensor([case.tokens[: case.n_prompt]], device=model.device),
        _blocks(model)[case.layer],
    )

    def patch(_: Any, __: Any, x: Tensor) -> None:
        if x.shape[1] > 1:
            x[0, -2] = x[0, 20]

    with block.register_forward_hook(patch):
        settings = {"max_new_tokens": case.new_tokens, "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[
            0, case.n_prompt :
        ]


@torch.no_grad()
def plain_pass(model: Any, case: Any) -> Tensor:
    with attending(model, "eager"):
        return model(torch.tensor([case.tokens], device=model.device), use_cache=False).logits[
            0, :, :8
        ]


@torch.no_grad()
def best_batch(model: Any, case: Any) -> int:
    """For the peers that take one. It doubles for as long as that saves a twentieth."""
    x, size, best = embedded(model, case.tokens), 1, math.inf
    while size <= 128:
        start = time.perf_counter()
        next_logits(model, x.repeat(size, 1, 1)).cpu()
        if (each := (time.perf_counter() - start) / size) > 0.95 * best:
            break
        best, size = each, 2 * size
    return size // 2


matmul_rates = cases.matmul_rates
