"""`ma.check`: whether a model does here what it does in plain `transformers`.

A `Comparison` holds both copies. It finds and edits an activation in the plain one by its value, so
that no name is needed. Each thing that is tried becomes a line of the `Check`.
"""

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechattr.adapters.loading import plain_copy
from mechattr.circuits.circuit import Circuit
from mechattr.core.edits import NO_EDITS, Capability, Intervention, Reach
from mechattr.core.example import Example
from mechattr.core.site import CROSS_KINDS, KINDS, Site, hook_name, layer_of
from mechattr.interventions.edits import fixed, patch
from mechattr.methods.attention import Rollout
from mechattr.methods.base import Method
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.gradient import GIM, AttnLRP, DeepLIFT
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Chooser, Model, load
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, MechattrWarning
from mechattr.support.numbers import mismatch, spread, stream, widen

_METHODS: dict[str, Method] = {
    "Grad-ELLM": GradELLM.recommended(),
    "AttnLRP": AttnLRP(),
    "GIM": GIM(),
    "Rollout": Rollout(),
}


TEXT = "The sky is blue and the grass is green now"
_SHORTER = "a dull film"
SITES = tuple(kind for kind in KINDS if kind != "result")
"""`result` needs a switch, and the plain model never computes it."""


_MASKED = -1e4
"""Lower attention scores are all the same."""


Status = Literal["works", "refused", "wrong"]


@dataclass(frozen=True)
class Line:
    group: str
    name: str
    status: Status
    detail: str


@dataclass(frozen=True, repr=False)
class Check:
    """What `ma.check` returns. It prints as a list, and has `passed` if nothing is "wrong".

    What is "refused" raises an `ma.MechattrError` when it is used, and so gives no number.
    """

    model: str
    lines: tuple[Line, ...]

    @property
    def passed(self) -> bool:
        return all(line.status != "wrong" for line in self.lines)

    def frame(self) -> pd.DataFrame:
        """With the columns group, name, status and detail."""
        return pd.DataFrame(map(dataclasses.asdict, self.lines))

    def __repr__(self) -> str:
        text = [f"{self.model}, against plain transformers"]
        for group in dict.fromkeys(line.group for line in self.lines):
            own = [line for line in self.lines if line.group == group]
            text.append(f"\n{group}")
            if working := [line.name for line in own if line.status == "works"]:
                text.append(f"  works: {', '.join(working)}")
            for status, word in (("refused", "refused"), ("wrong", "WRONG")):
                text += [f"  {word}: {x.name}. {x.detail}" for x in own if x.status == status]
        ending = "Nothing differs." if self.passed else "Do not trust what is marked WRONG."
        return "\n".join([*text, "", ending])


def check(model: Any, plain: Any = None, **options: Any) -> Check:
    """Compare a model with plain `transformers`, and say what works, what is refused and why.

    `model` is what `ma.load` takes, with its `options`, or a model that has been loaded. Its edits
    are left out. A second copy is made to compare with, unless you give it as `plain`, in eval mode
    and with eager attention. The texts are a dozen tokens long.
    """
    if isinstance(model, str | os.PathLike) or "tokenizer" in options:
        model = load(model, **options)
    require_model(model)
    tokenizer = model.processor.tokenizer
    if plain is None:
        is_trusted = options.get("trust_remote_code", False)
        plain, tokenizer = plain_copy(model.hooked, options.get("device_map"), is_trusted)
    elif plain is model.original and model.is_causal:
        raise MechattrError("TransformerLens has taken `plain` over. Load another copy of it.")
    with torch.no_grad():
        attempts = _attempts(Comparison(model.with_edits(NO_EDITS), plain, tokenizer))
        lines = tuple(tried(*attempt) for attempt in progress("checks", attempts))
    return Check(model.origin()["name"] or type(plain).__name__, lines)


def tried(group: str, name: str, attempt: Callable[[], object]) -> Line:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MechattrWarning)
            attempt()
    except torch.OutOfMemoryError:
        raise
    except MechattrError as error:
        return Line(group, name, "refused", str(error))
    except DiffersError as error:
        return Line(group, name, "wrong", str(error))
    except Exception as error:  # An unknown architecture may fail in any way.
        return Line(group, name, "wrong", f"It raised {type(error).__name__}: {error}")
    return Line(group, name, "works", "")


class DiffersError(Exception):
    pass


def require_same(
    found: Tensor, expected: Tensor, dtype: torch.dtype, what: str, scale: Tensor | None = None
) -> None:
    """Within 0.5% of `scale`, by default of what is expected, beyond the rounding of `dtype`."""
    if found.shape != expected.shape:
        raise DiffersError(f"{what} has shape {list(found.shape)}, and not {list(expected.shape)}.")
    if gap := mismatch(found, expected, dtype, expected if scale is None else scale):
        raise DiffersError(f"{what} is off by {gap:.1%}.")


@dataclass(frozen=True)
class Match:
    number: int
    """Among the tensors that the pass's operations give."""
    is_transposed: bool
    """Whether its heads come before its positions, where ours do not, or the other way round."""


class _EachResult(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.number = -1

    def see(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return tuple(map(self._next, result)) if type(result) is tuple else self._next(result)

    def _next(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        self.number += 1
        return self.see(x)


class Finder(_EachResult):
    """After a pass, `matches` has the first result that equals each of `wanted`."""

    def __init__(self, wanted: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.matches: dict[str, Match] = {}
        self.keys = {name: x.shape[-1] for name, x in wanted.items() if Site(name).is_scores}
        self.layouts: dict[int, list[tuple[str, bool, Tensor]]] = {}
        for name, x in wanted.items():
            for is_transposed in (False, True)[: 1 + (x.ndim == 4)]:
                flat = _comparable(x.transpose(1, 2) if is_transposed else x, self.keys.get(name))
                self.layouts.setdefault(x.numel(), []).append((name, is_transposed, flat))
        self.share = max(1e-3, 16 * max(torch.finfo(x.dtype).eps for x in wanted.values()))

    def see(self, x: Tensor) -> Tensor:
        open_ = [one for one in self.layouts.get(x.numel(), ()) if one[0] not in self.matches]
        for name, is_transposed, own in open_:
            flat = _comparable(x, self.keys.get(name))
            if (flat - own).norm() <= self.share * own[own > _MASKED].norm():
                self.matches.setdefault(name, Match(self.number, is_transposed))
        return x


class Editor(_EachResult):
    """Replaces one result of a pass by `change` of it."""

    def __init__(self, match: Match, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.match, self.change = match, change

    def see(self, x: Tensor) -> Tensor:
        return self.change(x) if self.number == self.match.number else x


def _comparable(x: Tensor, keys: int | None) -> Tensor:
    """Attention scores, in rows of `keys`, may differ by a shift that softmax ignores."""
    x = widen(x.detach()).cpu()
    if keys is None:
        return x.flatten()
    rows = x.reshape(-1, keys)
    return (rows - rows.amax(dim=1, keepdim=True)).flatten().clamp(min=_MASKED)


class Comparison:
    def __init__(self, model: Model, plain: Any, tokenizer: Any) -> None:
        self.model, self.plain, self.tokenizer = model, plain, tokenizer
        self.layout, self.dtype = model.layout, model.dtype
        self.kinds = SITES + CROSS_KINDS if model.has_encoder else SITES
        target = 0 if model.is_classifier else [5, 9, 7] if model.has_encoder else [5]
        self.example, self.shorter = (
            model.example(text, target, readout="log_odds") for text in (TEXT, _SHORTER)
        )
        self.ids = self.example.tokens[: self.example.n_prompt]

    def plain_logits(self, example: Example, **inputs: Any) -> Float[Tensor, "_pos vocab"]:
        """At the example's positions, as `model.logits` gives them."""
        device, ids = self.plain.get_input_embeddings().weight.device, example.tokens.tolist()
        inputs["input_ids"] = ids[: example.n_prompt] if self.model.has_encoder else ids
        if self.model.has_encoder:
            inputs["decoder_input_ids"] = self.model.processor.start + ids[example.n_prompt :]
        inputs = {name: torch.as_tensor(x)[None].to(device) for name, x in inputs.items()}
        logits = self.plain(**inputs).logits
        logits = widen(logits.reshape(-1, logits.shape[-1]))
        before = len(ids) - len(logits) if self.model.has_encoder else 0
        return torch.nn.functional.pad(logits, (0, 0, before, 0))

    def plain_score(self, example: Example) -> Float[Tensor, ""]:
        logits = self.plain_logits(example)
        read = logits if self.model.is_classifier else logits[example.predicting_positions]
        return example.read(read).sum()

    def in_its_stack(self, name: str, x: Tensor, example: Example) -> Tensor:
        """A view of an activation at the positions that the plain model computes it at."""
        if not self.model.has_encoder:
            return x
        site, source = Site(name), slice(example.n_prompt)
        answer = slice(example.n_prompt - len(self.model.processor.start), None)
        in_encoder = (layer_of(name) or 0) < self.layout.n_encoder_layers
        own = source if in_encoder or site.kind in ("cross_k", "cross_v") else answer
        if not site.has_keys:
            return x[:, own]
        return x[:, :, own, source if site.kind in CROSS_KINDS else own]

    def same_logits(self, found: Tensor, expected: Tensor, what: str) -> None:
        require_same(found, expected, self.dtype, what, spread(expected))

    def tokens(self) -> None:
        """A decoder's text is open, so it gets nothing that the tokenizer puts at the end."""
        theirs = self.tokenizer(TEXT)["input_ids"]
        is_open = self.model.processor.continues_the_prompt
        if self.ids.tolist() != (theirs[: len(self.ids)] if is_open else theirs):
            raise DiffersError(f"{TEXT!r} becomes {self.ids.tolist()}, and not {theirs}.")

    def logits(self) -> None:
        self.same_logits(self.model.logits(self.example), self._clean, "A pass")

    def pair(self) -> None:
        example, inputs = self.model.example(TEXT, 0, pair=_SHORTER), self.tokenizer(TEXT, _SHORTER)
        if inputs.pop("input_ids") != example.tokens.tolist():
            raise DiffersError("A pair has other ids than the tokenizer gives it.")
        self.same_logits(self.model.logits(example), self.plain_logits(example, **inputs), "A pair")

    def generation(self) -> None:
        """Each token must be the best, up to rounding, in a plain pass with no cache."""
        for example in self.model.generate([TEXT, _SHORTER], max_tokens=6):
            ids, logits = example.tokens[None], self.plain_logits(example)
            chooser = Chooser(self.model.processor, ids[:, : example.n_prompt])
            rounding = max(1e-4, 4 * torch.finfo(self.dtype).eps) * float(logits.abs().max())
            for at, id_ in enumerate(example.targets, example.n_prompt):
                (scores,) = chooser.scores(ids[:, :at], logits[None, at - 1])
                if scores.max() - scores[id_] > rounding:
                    raise DiffersError(f"It generates {example.output!r}, and not the likeliest.")

    def gradients(self) -> None:
        name, live = hook_name("embed", 0), list[Tensor]()

        def tap(x: Tensor) -> Tensor:
            live.append(x.detach().requires_grad_())
            return live[0].clone()

        with torch.enable_grad(), Editor(self._match(name), tap):
            score = self.plain_score(self.example)
        (expected,) = torch.autograd.grad(score, live)
        found = self.in_its_stack(name, self.model.gradients(self.example, "embed"), self.example)
        require_same(found, expected.view(found.shape), self.dtype, "The gradient")

    def site(self, kind: str) -> None:
        """Its value is one that the plain pass computes, and an edit does the same in both."""
        layers = self._layers(kind)
        for layer in layers:
            site, name = Site(kind, None if kind == "embed" else layer), hook_name(kind, layer)
            site.names(self.layout)
            found = self._recorded[name]
            if not site.has_keys and found.shape[-1] != site.width(self.layout):
                raise DiffersError(f"{name} has the shape {list(found.shape)}.")
            self._match(name)
        if kind == "embed":  # Baselines are made from it.
            require_same(self.model.embed(self.example)[None], found, self.dtype, "model.embed")
        is_in_both_stacks = self.model.has_encoder and kind not in CROSS_KINDS
        for layer in {layers[0], layers[-1]} if is_in_both_stacks else {layers[len(layers) // 2]}:
            edit, editor = self._scaling(kind, layer)
            with editor:
                expected = self.plain_logits(self.example)
            found = self.model.under(edit).logits(self.example)
            require_same(found, expected, self.dtype, "An edit", expected - self._clean)

    def stream(self) -> None:
        """Each block's output is its input with what its attention and its MLP write."""
        kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
        *parts, total = (widen(self.model.read(self.example, kind)) for kind in kinds)
        if self.model.has_encoder:
            parts[1][self.layout.n_encoder_layers :] += self.model.read(
                self.example, "cross_attn_out"
            )
        try:
            require_same(torch.stack(parts).sum(dim=0), total, self.dtype, "Their sum")
        except DiffersError:
            if reason := self.model.lacks(Capability.EDGES):
                raise MechattrError(f"Circuits are refused, as {reason}.") from None
            raise

    def shortcut(self, capability: Capability) -> None:
        """A padded sweep of late edits takes every shortcut that does not need a gradient."""
        if reason := self.model.why_not(capability):
            raise MechattrError(f"It is not taken, as {reason}. Results are the same, but slower.")
        match capability:
            case Capability.UNWRAPPED:
                wrapped = self.model.without(capability).logits(self.example)
                self.same_logits(self.model.logits(self.example), wrapped, "A pass")
            case Capability.FUSED:
                self._with(long_from=1).logits()
                self._with(long_from=1).gradients()
            case Capability.CHECKPOINTS:
                self._with(memory=1).gradients()
            case Capability.ONE_BACKWARD:
                _as_without_shortcuts(self, GradELLM())
            case _:
                require_same(*self._sweep, self.dtype, "A sweep")

    def _with(self, **settings: int) -> "Comparison":
        other = copy.copy(self)
        other.model = copy.copy(self.model)
        vars(other.model).update(settings)
        return other

    @functools.cached_property
    def _sweep(self) -> tuple[Tensor, Tensor]:
        last = self.layout.n_layers - 1
        position = -1 if self.model.has_encoder else self.shorter.n_prompt - 1
        name, site = hook_name("resid_pre", last), Site("resid_pre", last, positions=position)
        factors, examples, expected = (0.5, 0.8, 1.5, 2.0), (self.example, self.shorter), []
        for example in examples:
            recorded = self.model.record(example, site)[name]
            match = self._found({name: recorded}, example)[name]
            for factor in factors:
                scale = torch.ones(recorded.shape).index_fill(
                    1, site.position_indices(example), factor
                )
                with Editor(
                    match, functools.partial(_times, self.in_its_stack(name, scale, example))
                ):
                    expected.append(self.plain_score(example))
        edits = [site.edit(functools.partial(torch.mul, other=f), pointwise=True) for f in factors]
        return self.model.sweep(examples, edits).flatten(), torch.stack(expected)

    @functools.cached_property
    def _clean(self) -> Float[Tensor, "_pos vocab"]:
        return self.plain_logits(self.example)

    def _layers(self, kind: str) -> list[int]:
        """The first two that have it, as layers may alternate, and the last. Or one, to refuse."""
        count = 1 if kind == "embed" else self.layout.n_layers
        having = [n for n in range(count) if hook_name(kind, n) in self.layout.points]
        return sorted({*having[:2], *having[-1:]}) or [0]

    @functools.cached_property
    def _recorded(self) -> dict[str, Tensor]:
        names = [hook_name(kind, layer) for kind in self.kinds for layer in self._layers(kind)]
        found = self.model.record(
            self.example, [name for name in names if name in self.layout.points]
        )
        return dict(found.items())

    @functools.cached_property
    def _matches(self) -> dict[str, Match]:
        return self._found(self._recorded, self.example)

    def _found(self, wanted: dict[str, Tensor], example: Example) -> dict[str, Match]:
        with Finder(
            {name: self.in_its_stack(name, x, example) for name, x in wanted.items()}
        ) as finder:
            self.plain_logits(example)
        return finder.matches

    def _match(self, name: str) -> Match:
        if name not in self._matches:
            raise DiffersError(f"The plain pass computes nothing that equals {name}.")
        return self._matches[name]

    def _scaling(self, kind: str, layer: int) -> tuple[Intervention, Editor]:
        """Each entry by a random factor of its own. To attention scores it is added instead."""
        name = hook_name(kind, layer)
        match, shape = self._match(name), self._recorded[name].shape
        factors = 0.5 + torch.rand(shape, generator=stream("check", 0))
        change = _plus if Site(name).is_scores else _times
        theirs = self.in_its_stack(name, factors, self.example)
        if kind == "embed" and self.model.has_encoder:  # The plain model's is the source's alone.
            factors[:, self.example.n_prompt :] = 1
        edit = Site(name).edit(functools.partial(change, factors))
        theirs = theirs.transpose(1, 2) if match.is_transposed else theirs
        return edit, Editor(match, functools.partial(change, theirs))


def _plus(terms: Tensor, x: Tensor) -> Tensor:
    return x + terms.reshape(x.shape).to(x)


def _times(factors: Tensor, x: Tensor) -> Tensor:
    return x * factors.reshape(x.shape).to(x)


def _attempts(both: Comparison) -> list[tuple[str, str, Any]]:
    model, partial = both.model, functools.partial
    whole = {"tokens": both.tokens, "logits": both.logits, "gradients": both.gradients}
    is_classifier = model.is_classifier
    whole |= {"sentence pairs": both.pair} if is_classifier else {"generation": both.generation}
    whole["the sum of the stream"] = both.stream
    shortcuts = [one for one in Capability if one not in (Capability.NEURONS, Capability.EDGES)]
    tools = {name: partial(_as_without_shortcuts, both, one) for name, one in _METHODS.items()}
    tools |= {"DeepLIFT": partial(_conserves, both), "fixed routing": partial(_holds, both)}
    return [
        *(("Model", name, attempt) for name, attempt in whole.items()),
        *(("Sites, read and edited", kind, partial(both.site, kind)) for kind in both.kinds),
        *(("Shortcuts", one.value, partial(both.shortcut, one)) for one in shortcuts),
        *(
            ("Tools that need more than gradients", name, attempt)
            for name, attempt in tools.items()
        ),
        ("Tools that need more than gradients", "circuits", partial(_reroutes, both)),
    ]


def _as_without_shortcuts(both: Comparison, method: Method) -> None:
    views = both.model, both.model.reaching(Reach.BATCH)
    fast, slow = (method(view, both.example).scores for view in views)
    require_same(fast, slow, both.dtype, "With shortcuts it")


def _conserves(both: Comparison) -> None:
    gap = DeepLIFT()(both.model, both.example).checks["relative_gap"]
    if gap > max(0.05, 64 * torch.finfo(both.dtype).eps):
        raise DiffersError(f"Its scores miss f(input) - f(baseline) by {gap:.0%}.")


def _reroutes(both: Comparison) -> None:
    """Dropping every edge into a head's queries, or out of an MLP, is patching that activation."""
    model, ids = both.model, both.ids.tolist()
    whole, layer = Circuit.of(model), min(1, model.layout.n_layers - 1)
    example = model.example(ids, [5], readout="log_odds", counterfactual=[ids[0], *ids[:0:-1]])
    edges = whole.frame()
    for end, name, site in (
        ("destination", f"a{layer}.h0<q>", Site("q", layer, 0)),
        ("source", "m0", Site("mlp_out", 0)),
    ):
        dropped = whole.with_mask(torch.tensor((edges[end] != name).to_numpy()))
        clean, found, expected = model.sweep(example, [NO_EDITS, dropped, patch(site)])
        effect = (expected - clean).abs() + 0.2  # A head may hardly matter, and logits round.
        require_same(found, expected, both.dtype, f"Dropping the edges of {name}", effect)


def _holds(both: Comparison) -> None:
    model, example = both.model, both.example
    held = model.under(fixed(model, example))
    both.same_logits(held.logits(example), model.logits(example), "The clean pass")
