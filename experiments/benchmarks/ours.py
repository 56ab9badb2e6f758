"""mechattr's side. A method gives the scores of its middle target, on the tokens that it sees."""

import functools
import itertools
import tempfile
import warnings
from typing import Any

import cases
import torch

import mechattr as ma


def load(case: Any) -> Any:
    warnings.simplefilter("ignore", ma.MechattrWarning)
    return ma.load(case.model, device=case.device, dtype=case.dtype)


matmul_rates = cases.matmul_rates


def example(model: Any, case: Any) -> Any:
    return model.example(
        case.tokens[: case.n_prompt], case.tokens[case.n_prompt :], readout="logit"
    )


def _middle(method: Any, model: Any, case: Any) -> torch.Tensor:
    scores = method(model, example(model, case)).scores
    return scores[len(scores) // 2, : case.n_prompt + len(scores) // 2]


grad_ellm = functools.partial(_middle, ma.GradELLM())
attention = functools.partial(_middle, ma.Attention())
value_zeroing = functools.partial(_middle, ma.ValueZeroing())
saliency = functools.partial(_middle, ma.Saliency())
input_x_gradient = functools.partial(_middle, ma.InputXGradient())


def integrated_gradients(model: Any, case: Any) -> torch.Tensor:
    return _middle(ma.IntegratedGradients(steps=case.steps, baseline="unk"), model, case)


def occlusion(model: Any, case: Any) -> torch.Tensor:
    return _middle(ma.Occlusion(baseline="unk"), model, case).abs()


def _pi_soft(routing: Any, model: Any, case: Any) -> torch.Tensor:
    one = example(model, case)
    attribution = ma.Attribution(one, cases.token_scores(len(one.tokens)) * one.visible)
    metrics = [kind(routing=routing, draws=case.draws) for kind in (ma.PiSoftNC, ma.PiSoftNS)]
    curves: list[Any] = [score.curve for score in ma.evaluate(model, [attribution], metrics)[0]]
    return torch.cat(curves)


pi_soft = functools.partial(_pi_soft, ma.dynamic)
pi_soft_fixed = functools.partial(_pi_soft, ma.fixed)


def cage(model: Any, case: Any) -> torch.Tensor:
    one = example(model, case)
    runs = itertools.pairwise(case.cuts)
    spans = {str(a): (one.offsets[a][0], one.offsets[b - 1][1]) for a, b in runs}
    direct = ma.cage(model, one, ma.Perturbation(baseline="eos"), units=spans, mode="raw").direct
    return torch.cat([row[: case.cuts.index(case.n_prompt) + i] for i, row in enumerate(direct)])


def default_graph(model: Any, case: Any) -> torch.Tensor:
    return ma.cage(model, example(model, case).reading("log_odds")).sources()


def patchscopes(model: Any, case: Any) -> list[int]:
    """The prompt is both source and target: its 20th token goes into its last but one."""
    source = case.tokens[: case.n_prompt]
    scope = ma.Scope(model.hooked.tokenizer.decode(source), at=case.n_prompt - 2)
    settings: Any = {"position": 20, "into_layers": "same", "max_tokens": case.new_tokens}
    readings = ma.patchscope_sweep(model, source, prompt=scope, **settings)
    return list(readings[case.layer, case.layer].tokens)


def plain_pass(model: Any, case: Any) -> torch.Tensor:
    return model.logits(case.tokens)[:, :8]


def proxyspex(_: Any, case: Any) -> list[float]:
    spectrum = ma.ProxySPEX(budget=case.budget)(ma.Game(cases.planted, 32))
    spectrum.shapley()
    return cases.r2(spectrum.predict)


def _short_examples(model: Any, case: Any, count: int) -> list[Any]:
    rows = cases.short_rows(case, count)
    return [model.example(row[:-1], row[-1:], readout="logit") for row in rows]


def _many(method: Any, model: Any, case: Any) -> torch.Tensor:
    found = ma.attribute(model, method, _short_examples(model, case, case.prompts))
    return torch.cat([one.scores[0, :-1] for one in found])


many_gradients = functools.partial(_many, ma.InputXGradient())
many_grad_ellm = functools.partial(_many, ma.GradELLM())


_DELETION = ma.Deletion(baseline="zero")


def a_run(model: Any, case: Any) -> list[float]:
    examples = _short_examples(model, case, case.rows)
    with tempfile.TemporaryDirectory() as folder:
        run = ma.run(model, examples, methods=ma.InputXGradient(), metrics=_DELETION, out=folder)
        return run.frame()["value"].tolist()


def evaluated(model: Any, case: Any) -> list[float]:
    """What `a_run` computes, with nothing stored."""
    found = ma.attribute(model, ma.InputXGradient(), _short_examples(model, case, case.rows))
    both = [each for one in found for each in (one, one.shuffled())]
    return [score.value for (score,) in ma.evaluate(model, both, [_DELETION])]


def own_gradients(model: Any, case: Any) -> torch.Tensor:
    examples = _short_examples(model, case, case.prompts)
    x = model.read(examples, "embed", pad=True)
    scores = (x * model.gradients(examples, "embed", pad=True)).sum(dim=-1)
    return torch.cat([own[0, : e.n_prompt] for e, own in zip(examples, scores, strict=True)])


def _pairs(early: bool, model: Any, case: Any) -> list[Any]:
    return [
        model.example(prompt, [target], foil=[foil], counterfactual=other)
        for prompt, other, target, foil in cases.pairs(case, model.hooked.tokenizer, early)
    ]


def _heads(early: bool, model: Any, case: Any) -> torch.Tensor:
    return ma.activation_patching(model, _pairs(early, model, case), "z").scores


def own_sweep(model: Any, case: Any) -> torch.Tensor:
    cfg, examples = model.hooked.cfg, _pairs(True, model, case)
    heads = [ma.Site("z", n, head) for n in range(cfg.n_layers) for head in range(cfg.n_heads)]
    drops = model.score(examples)[:, None] - model.sweep(examples, map(ma.patch, heads))
    return drops.mean(dim=0).view(cfg.n_layers, cfg.n_heads)


heads = functools.partial(_heads, False)
heads_early = functools.partial(_heads, True)


def short_passes(model: Any, case: Any) -> torch.Tensor:
    return torch.stack([model.score(example) for example in _short_examples(model, case, 20)])


def generating(model: Any, case: Any) -> tuple[int, ...]:
    return model.generate(case.tokens[:15], 2 * case.new_tokens).targets


def eap_ig(model: Any, case: Any) -> torch.Tensor:
    case.pairs *= 4
    return ma.EAPIG(steps=5)(model, _pairs(True, model, case)).scores
