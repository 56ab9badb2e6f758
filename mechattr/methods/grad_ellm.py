"""Grad-ELLM (arXiv 2601.03089): the gradient at the head outputs, weighted by key similarity."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechattr.core.edits import Capability
from mechattr.core.example import Example, sequences_of
from mechattr.core.grid import Grid
from mechattr.core.readouts import Readout
from mechattr.core.results import Attribution, on_all_positions
from mechattr.core.site import NEURONS, Site, after_w_o, hook_name
from mechattr.core.units import Units, group, sentences
from mechattr.interventions.rules import lacks_neurons, lrp_rules
from mechattr.methods.base import BatchedMethod
from mechattr.methods.perturbation import Players
from mechattr.runtime.checks import check
from mechattr.runtime.model import Heads, Layers, Model, Rules
from mechattr.support.batches import Attempt
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite
from mechattr.support.settings import Count, Share, describe, spelled_out


class Flow(NamedTuple):
    """One layer's λ_i · w·v_i, and whether some λ is undefined."""

    heads: Float[Tensor, "example target head pos"]
    is_constant: Bool[Tensor, "example"]


@dataclass(frozen=True)
class GradELLM(BatchedMethod):
    """The sum over the last `layers` layers, or their last share `depth`, of ReLU(λ_i · w·v_i).

    w is the gradient of the target at the concatenated head outputs, and v_i token i's value. λ_i
    is the cosine of the query with token i's key, before rotary and with all heads concatenated,
    min-max scaled over the visible tokens; with `loosen=False`, the softmax of their dot product.

    The defaults take w before W_O, in the basis of v, and pair each query head with the key-value
    head that the model gives it. `published()` does what the authors' first code and Inseq do.

    Three settings are ours. `similarity="attention"` gives each head its own λ: the square root of
    its attention, or with `loosen=False` the attention itself. `rules="lrp"` takes w under the
    backward rules of `AttnLRP`, still in one pass. The ReLU is taken of each `clip_by` unit's
    sum, so that noise cancels within a sentence and does not grow with its length.

    In an encoder-decoder it reads the decoder's cross-attention, and so scores only the source.
    """

    layers: Count | None = None
    loosen: bool = True
    gradient_at: Literal["before", "after"] = "before"
    kv_map: Literal["model", "tile"] = "model"
    readout: Readout | None = None
    depth: Share = 0.5
    similarity: Literal["cosine", "attention"] = "cosine"
    rules: Literal["gradient", "lrp"] = "gradient"
    clip_by: Players = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.similarity == "attention" and self.gradient_at == "after":
            raise MechattrError(
                "After W_O the gradient has no heads to weight by their attention. Use "
                "gradient_at='before', or similarity='cosine'."
            )

    @classmethod
    def recommended(cls) -> "GradELLM":
        """The setting that found known causes most often in decoders."""
        return cls(depth=0.25, similarity="attention", rules="lrp")

    @classmethod
    def cage(cls) -> "GradELLM":
        """The recommended setting on sentences, which is the default base of `ma.cage`."""
        return replace(GradELLM.recommended(), clip_by=sentences)

    @classmethod
    def published(cls) -> "GradELLM":
        """As the authors' commit 5daa6c0: w after W_O, and keys and values tiled over the heads."""
        return cls(gradient_at="after", kv_map="tile")

    def in_batches(self, model: Model, examples: Sequence[Example]) -> Iterator[Attempt]:
        each_target = not model.allows(Capability.ONE_BACKWARD)
        return model.batches(examples, "backward", each_target=each_target)

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        asked = [example.reading(self.readout) for example in batch]
        if len({_layers_below(model, example) for example in asked}) > 1:
            return [self.explain_batch(model, [example])[0] for example in asked]
        return self._attributions(model, asked, self._heads(model, asked))

    def _attributions(
        self, model: Model, examples: list[Example], layers: Layers
    ) -> list[Attribution]:
        units = [group(e, self.clip_by) for e in examples] if self.clip_by else []
        total, constant, owners = torch.zeros(()), {}, _owners(units)
        for layer, flow in self._flows(model, examples, layers):
            own = flow.heads.sum(dim=2)
            total = total.to(own) + own.where(_passes(own, owners), 0)
            constant[layer] = flow.is_constant.to(model.device)

        total, is_flat, results = total.cpu(), torch.stack([*constant.values()]).T.tolist(), []
        for row, example in enumerate(examples):
            flags = self._flags(model, list(itertools.compress(constant, is_flat[row])))
            found = Attribution(example, _own(model, example, total[row]), flags=flags)
            results.append(found.pooled(units[row], found.rows) if units else found)
        return results

    def _flags(self, model: Model, flat: list[int]) -> list[str]:
        flags = []
        if flat:
            flags.append(
                f"some targets get 0 from layers {flat}, where all their keys are equally similar"
            )
        if self.rules == "lrp" and (reason := lacks_neurons(model)):
            flags.append(f"LRP's rule for MLPs was left out, as {reason}")
        return flags

    def by_layer(self, model: Model, example: Example) -> Grid:
        """[target, layer, pos], which sums over layers to the attribution."""
        return self._grid(model, example, by_head=False)

    def by_head(self, model: Model, example: Example) -> Grid:
        """[target, layer, head, pos]: each head's signed share, where its layer passes the ReLU."""
        if self.gradient_at == "after":
            raise MechattrError(
                "After W_O the gradient has no heads, so the sum does not split. Use by_layer, or "
                "gradient_at='before'."
            )
        return self._grid(model, example, by_head=True)

    def _grid(self, model: Model, example: Example, by_head: bool) -> Grid:
        check(model, example)
        example, scores = example.reading(self.readout), {}
        owners = _owners([group(example, self.clip_by)] if self.clip_by else [])
        for layer, flow in self._flows(model, [example], self._heads(model, [example])):
            (kept,) = flow.heads.where(_passes(flow.heads.sum(dim=2), owners)[:, :, None], 0)
            scores[layer] = _own(model, example, kept if by_head else kept.sum(dim=1))
        axes = {"target": range(len(example.targets)), "layer": list(scores)}
        if by_head:
            axes["head"] = range(model.hooked.cfg.n_heads)
        axes["pos"] = range(len(example.tokens))
        stacked = finite(torch.stack(list(scores.values()), dim=1))
        made_by: dict[str, Any] = {"origin": model.origin(), "settings": spelled_out(self)}
        return Grid(
            stacked, axes, Site(model.layout.attending("z")), example, describe(self), **made_by
        )

    def _heads(self, model: Model, examples: list[Example]) -> Layers:
        return model.head_gradients(sequences_of(examples)[0], *self._asked(model, examples[0]))

    def _asked(self, model: Model, example: Example) -> tuple[dict[int, str], bool, Rules]:
        """The points of the gradient, whether patterns are needed, and the backward rules."""
        rules = Rules()
        if self.rules == "lrp":
            rules = lrp_rules(model, conservative=False, mlps=not lacks_neurons(model))
        points = self._points(model, _layers_below(model, example))
        return points, self.similarity == "attention", rules

    def _flows(
        self, model: Model, examples: list[Example], layers: Layers
    ) -> Iterator[tuple[int, Flow]]:
        """For one batch. A whole foil is another sequence, whose flow is subtracted."""
        sequences, owners = sequences_of(examples)
        count, visible = len(examples), _visible(model, sequences).to(model.device)
        for layer, heads in layers:
            flows, is_constant = self._flow(heads, visible.to(heads.q.device))
            for rival, row in enumerate(owners[count:], count):
                # A foil shares the prompt with its example, and nothing after it.
                own, theirs = (
                    flows[at, : len(sequences[at].targets), :, : examples[row].n_prompt]
                    for at in (row, rival)
                )
                own, theirs = own.movedim(0, -1), theirs.movedim(0, -1)
                own.copy_(examples[row].less_foil(own, theirs))
            yield layer, Flow(flows[:count], is_constant[:count])

    def _points(self, model: Model, n_layers: int) -> dict[int, str]:
        """Where each layer's gradient is taken."""
        cfg = model.hooked.cfg
        having = n_layers - model.layout.n_encoder_layers
        count = self.layers or math.ceil(round(having * self.depth, 6))
        if count > having:
            where = " in its decoder" if model.has_encoder else ""
            where = " below the readout" if n_layers < cfg.n_layers else where
            raise MechattrError(f"layers={count}, but the model has {having}{where}. Lower it.")
        if self.gradient_at == "after" and model.has_circuit:
            raise MechattrError(
                "In a circuit each head has edges of its own, so their sum after W_O has no one "
                "gradient. Use gradient_at='before'."
            )
        if self.gradient_at == "after" and cfg.n_heads * cfg.d_head != cfg.d_model:
            raise MechattrError(
                f"The gradient after W_O has {cfg.d_model} entries and the values "
                f"{cfg.n_heads * cfg.d_head}, so they cannot be multiplied. Use GradELLM()."
            )
        layers, attending = range(n_layers - count, n_layers), model.layout.attending
        if self.gradient_at == "after":
            return {layer: after_w_o(layer, attending("attn")) for layer in layers}
        return {layer: hook_name(attending("z"), layer) for layer in layers}

    def _flow(self, heads: Heads, visible: Bool[Tensor, "example target pos"]) -> Flow:
        q, k, v = heads.q, heads.k, heads.v
        if (shared := q.shape[2] // k.shape[2]) > 1:
            query_heads = "(kv n)" if self.kv_map == "model" else "(n kv)"
            k, v = (einops.repeat(x, f"e p kv d -> e p {query_heads} d", n=shared) for x in (k, v))
        is_constant = visible.new_zeros(len(q))
        if heads.pattern is not None:
            # The user's edit may have made a weight negative.
            weight = (
                heads.pattern.abs().sqrt().copysign(heads.pattern) if self.loosen else heads.pattern
            )
        else:
            similarity = _scaled_cosine if self.loosen else _softmax_of_dots
            weight, is_constant = similarity(q.flatten(2), k.flatten(2), visible)
            weight = weight[:, :, None]
        w = heads.gradient.reshape(q.shape)
        flow = einops.einsum(w, v, "e target head d, e pos head d -> e target head pos")
        return Flow(weight * flow, is_constant)


def _visible(model: Model, sequences: Sequence[Example]) -> Bool[Tensor, "example target pos"]:
    """The keys that each target's query sees. Padding sees none."""
    stops = [model.stop(sequence) for sequence in sequences]
    most = max(len(sequence.targets) for sequence in sequences)
    visible = torch.zeros(len(sequences), most, max(stops), dtype=torch.bool)
    for own, sequence, stop in zip(visible, sequences, stops, strict=True):
        keys = sequence.n_prompt if sequence.has_encoder else stop
        own[: len(sequence.targets), :keys] = sequence.visible[:, :keys]
    return visible


def _own(model: Model, example: Example, padded: Tensor) -> Float[Tensor, "target ... pos"]:
    return on_all_positions(example, padded[: len(example.targets), ..., : model.stop(example)])


def _owners(units: Sequence[Units]) -> Int[Tensor, "example pos"] | None:
    """Padding is a unit of its own, the first."""
    return pad_sequence([one.owners + 1 for one in units], batch_first=True) if units else None


def _passes(
    flow: Float[Tensor, "example target pos"], owners: Int[Tensor, "example _pos"] | None
) -> Bool[Tensor, "example target pos"]:
    """Where the ReLU lets it through. NaN does, so that it is found."""
    if owners is None:
        return ~(flow <= 0)
    width = flow.shape[2]  # A foil may be longer than every example.
    index = torch.nn.functional.pad(owners, (0, width - owners.shape[1])).to(flow.device)
    index, sums = index[:, None].expand_as(flow), flow.new_zeros(*flow.shape[:2], width + 1)
    return ~(sums.scatter_add(2, index, flow) <= 0).gather(2, index)


def _layers_below(model: Model, example: Example) -> int:
    """How many attention layers the readout follows."""
    site, cfg = example.readout_site, model.hooked.cfg
    model.require_one_reader("Grad-ELLM")
    if site is None:
        return cfg.n_layers
    before = ["embed", "resid_pre", "q", "k", "v"]
    if getattr(cfg, "parallel_attn_mlp", False):
        before += [*NEURONS, "mlp_out"]
    count = max(site.names(model.layout)) + (site.kind not in before)
    is_at_a_query = site.positions is None or site.position_indices(example).equal(
        example.read_positions
    )
    if model.has_encoder or not (count and is_at_a_query):
        raise MechattrError(
            f"Grad-ELLM follows the attention of one position, so it cannot explain {site}. Use "
            "Occlusion or a gradient method."
        )
    return count


def _scaled_cosine(
    q: Float[Tensor, "example target width"],
    k: Float[Tensor, "example pos width"],
    visible: Bool[Tensor, "example target pos"],
) -> tuple[Float[Tensor, "example target pos"], Bool[Tensor, "example"]]:
    q, k = (torch.nn.functional.normalize(x, dim=2) for x in (q, k))
    cosine = q @ k.mT
    low = cosine.where(visible, math.inf).amin(dim=2, keepdim=True)
    spread = cosine.where(visible, -math.inf).amax(dim=2, keepdim=True) - low
    constant = visible & (spread < 1e-6)  # Equal but for rounding, which scaling would blow up.
    return ((cosine - low) / spread).where(visible & ~constant, 0), constant.flatten(1).any(dim=1)


def _softmax_of_dots(
    q: Float[Tensor, "example target width"],
    k: Float[Tensor, "example pos width"],
    visible: Bool[Tensor, "example target pos"],
) -> tuple[Float[Tensor, "example target pos"], Bool[Tensor, "example"]]:
    dots = q @ k.mT / math.sqrt(q.shape[2])
    return dots.where(visible, -math.inf).softmax(dim=2), visible.new_zeros(len(q))
