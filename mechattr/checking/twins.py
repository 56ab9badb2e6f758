"""One model twice, ours and the plain one, and what is compared between them."""

import functools
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.checking.operations import Editor, Finder, Match
from mechattr.checking.report import DiffersError, require_same
from mechattr.core.example import Example
from mechattr.core.intervention import Capability, Intervention
from mechattr.core.site import KINDS, Site, hook_name
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import spread, widen
from mechattr.support.seeds import stream

TEXT = "The sky is blue and the grass is green now"
_SHORTER = "a dull film"
SITES = tuple(kind for kind in KINDS if kind != "result")
"""`result` needs a switch, and the plain model never computes it."""


class Twins:
    def __init__(self, model: Model, plain: Any, tokenizer: Any) -> None:
        self.model, self.plain, self.tokenizer = model, plain, tokenizer
        self.layout, self.dtype = model.layout, model.dtype
        self.example, self.shorter = (
            model.example(text, 0 if self.model.is_classifier else [5], readout="log_odds")
            for text in (TEXT, _SHORTER)
        )
        self.ids = self.example.tokens[: self.example.n_prompt]

    def plain_logits(self, ids: Int[Tensor, "pos"], **inputs: Any) -> Float[Tensor, "_pos vocab"]:
        device = self.plain.get_input_embeddings().weight.device
        inputs = {name: torch.as_tensor(x)[None].to(device) for name, x in inputs.items()}
        logits = self.plain(ids[None].to(device), **inputs).logits
        return widen(logits.reshape(-1, logits.shape[-1]))

    def plain_score(self, example: Example) -> Float[Tensor, ""]:
        return example.read(self.plain_logits(example.tokens[: example.n_prompt])[-1:])[0]

    def same_logits(self, found: Tensor, expected: Tensor, what: str) -> None:
        require_same(found, expected, self.dtype, what, spread(expected))

    def tokens(self) -> None:
        """A decoder's text is open, so it gets nothing that the tokenizer puts at the end."""
        theirs = self.tokenizer(TEXT)["input_ids"]
        if self.ids.tolist() != (theirs if self.model.is_classifier else theirs[: len(self.ids)]):
            raise DiffersError(f"{TEXT!r} becomes {self.ids.tolist()}, and not {theirs}.")

    def logits(self) -> None:
        self.same_logits(self.model.logits(self.ids), self._clean, "A pass")

    def pair(self) -> None:
        example, inputs = self.model.example(TEXT, 0, pair=_SHORTER), self.tokenizer(TEXT, _SHORTER)
        ids = torch.tensor(inputs.pop("input_ids"))
        self.same_logits(self.model.logits(example), self.plain_logits(ids, **inputs), "A pair")

    def generation(self) -> None:
        """Each token must be the best, up to rounding, in a plain pass with no cache."""
        for example in self.model.generate([TEXT, _SHORTER], max_tokens=6):
            logits = self.plain_logits(example.tokens[:-1])[example.n_prompt - 1 :]
            chosen = logits[range(len(logits)), list(example.targets)]
            rounding = max(1e-4, 4 * torch.finfo(self.dtype).eps) * logits.abs().max()
            if (logits.amax(dim=1) - chosen).max() > rounding:
                raise DiffersError(f"It generates {example.output!r}, which is not the likeliest.")

    def gradients(self) -> None:
        name, live = hook_name("embed", 0), list[Tensor]()

        def tap(x: Tensor) -> Tensor:
            live.append(x.detach().requires_grad_())
            return live[0].clone()

        with torch.enable_grad(), Editor(self._match(name), tap):
            score = self.plain_score(self.example)
        (expected,) = torch.autograd.grad(score, live)
        found = self.model.gradients(self.example, Site("embed", positions="prompt"))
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
            require_same(self.model.embed(self.ids)[None], found, self.dtype, "model.embed")
        edit, editor = self._scaling(kind, layers[len(layers) // 2])
        with editor:
            expected = self.plain_logits(self.ids)
        effect = expected - self._clean
        require_same(
            self.model.under(edit).logits(self.ids), expected, self.dtype, "An edit", effect
        )

    def stream(self) -> None:
        """Each block's output is its input with what its attention and its MLP write."""
        kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
        *parts, total = (widen(self.model.read([self.ids], kind)) for kind in kinds)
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
        if capability is not Capability.ONE_BACKWARD:
            require_same(*self._sweep, self.dtype, "A sweep")

    @functools.cached_property
    def _sweep(self) -> tuple[Tensor, Tensor]:
        last, position = self.layout.n_layers - 1, self.shorter.n_prompt - 1
        name, site = hook_name("resid_pre", last), Site("resid_pre", last, positions=position)
        factors, examples, expected = (0.5, 0.8, 1.5, 2.0), (self.example, self.shorter), []
        for example in examples:
            ids = example.tokens[: example.n_prompt]
            match = self._found({name: self.model.record(ids, site)[name]}, ids)[name]
            for factor in factors:
                scale = torch.ones(len(ids), 1).index_fill(0, torch.tensor(position), factor)
                with Editor(
                    match, functools.partial(_times, scale.expand(-1, self.layout.d_model))
                ):
                    expected.append(self.plain_score(example))
        edits = [site.edit(functools.partial(torch.mul, other=f), pointwise=True) for f in factors]
        return self.model.sweep(examples, edits).flatten(), torch.stack(expected)

    @functools.cached_property
    def _clean(self) -> Float[Tensor, "_pos vocab"]:
        return self.plain_logits(self.ids)

    def _layers(self, kind: str) -> list[int]:
        """The first two that have it, as layers may alternate, and the last. Or one, to refuse."""
        count = 1 if kind == "embed" else self.layout.n_layers
        having = [n for n in range(count) if hook_name(kind, n) in self.layout.points]
        return sorted({*having[:2], *having[-1:]}) or [0]

    @functools.cached_property
    def _recorded(self) -> dict[str, Tensor]:
        names = [hook_name(kind, layer) for kind in SITES for layer in self._layers(kind)]
        found = self.model.record(self.ids, [name for name in names if name in self.layout.points])
        return dict(found.items())

    @functools.cached_property
    def _matches(self) -> dict[str, Match]:
        return self._found(self._recorded, self.ids)

    def _found(self, wanted: dict[str, Tensor], ids: Tensor) -> dict[str, Match]:
        with Finder(wanted) as finder:
            self.plain_logits(ids)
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
        change = _plus if kind == "attn_scores" else _times
        edit = Site(name).edit(functools.partial(change, factors))
        theirs = factors.transpose(1, 2) if match.is_transposed else factors
        return edit, Editor(match, functools.partial(change, theirs))


def _plus(terms: Tensor, x: Tensor) -> Tensor:
    return x + terms.reshape(x.shape).to(x)


def _times(factors: Tensor, x: Tensor) -> Tensor:
    return x * factors.reshape(x.shape).to(x)
