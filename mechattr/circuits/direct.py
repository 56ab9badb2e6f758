"""Direct logit attribution: what each head and MLP adds to the logit by no other path."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.circuits.paths import wiring_of
from mechattr.core.edges import BETWEEN_ENDS, Wiring, cut_edges
from mechattr.core.edits import overwrite
from mechattr.core.example import NO_FOIL, Example, less_foils, sequences_of
from mechattr.core.grid import Grid
from mechattr.core.readouts import Readout, readout_name
from mechattr.core.site import IN_THE_STREAM, Site, hook_name, one_site
from mechattr.methods.patching import checked, mean_grid
from mechattr.runtime.model import Examples, Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen

_IN_THE_STREAM = ("z", *IN_THE_STREAM)
_LINEAR = ("logit", "log_odds", "log_prob")
_METHOD = "direct effect"


def direct_effects(model: Model, examples: Examples, site: Site | str | None = None) -> Grid:
    """What a site adds directly to the logit difference, as [layer, (head)] (arXiv 2211.00593).

    Its output at the position read goes through the final norm, at the scale that the whole
    stream has there, and the unembedding. The weights need no folding, and the examples no
    counterfactual. With no site, the axis "site" has the input, every head and MLP, and "biases",
    which sum to `model.score`. Under edits it also has "edits": what they add to the stream.

    Log-odds are the target's logit less its rivals', weighted by their probabilities, less the
    entropy of those weights, which goes to "biases". A log-probability is split likewise.
    """
    wiring, listed = wiring_of(model), checked(model, examples)
    for example in listed:
        _require_linear(example)
    _require_uncut(model)
    graph, layout = wiring.graph, model.layout
    if site is None:
        site = Site("resid_post", graph.n_layers - 1)
        entries: list[Site | str] = [*map(graph.site, range(len(graph.sources))), "biases"]
        if model.intervention.edits or model.has_user_hooks():
            entries.append("edits")
        each = _each(model, wiring, listed, None)[:, : len(entries)]
        return mean_grid(model, listed, each, {"site": entries}, site, _METHOD)
    site = one_site(site)
    site.require_whole_width("ma.direct_effects")
    if site.kind not in _IN_THE_STREAM:
        raise MechattrError(
            f"{site.kind!r} is not written to the stream, so it has no direct effect. Choose one "
            f"of {', '.join(_IN_THE_STREAM)}."
        )
    axes = {"layer": list(site.names(layout))}
    each = _each(model, wiring, listed, site).unflatten(1, (len(axes["layer"]), -1))
    if site.has_heads:
        axes["head"] = site.head_indices(layout)
    each = each[:, :, axes["head"]] if site.has_heads else each[:, :, 0]
    return mean_grid(model, listed, each, axes, site, _METHOD)


def _require_linear(example: Example) -> None:
    if example.target_set or example.foil_set or example.readout not in _LINEAR:
        what = readout_name(example.readout)
        if example.target_set or example.foil_set:
            what += " of a set of tokens"
        raise MechattrError(
            f"Direct effects add up to a logit or a difference of logits, and not to the {what}. "
            "Use example.reading('logit') with single tokens, or ma.path_patching to 'logits'."
        )


def _require_uncut(model: Model) -> None:
    for edit in model.intervention.edits:
        site = edit.site
        replaces = edit.change is overwrite or edit.kind == "zero"
        if replaces and isinstance(site, Site) and site.kind in BETWEEN_ENDS:
            raise cut_edges()


def _each(
    model: Model, wiring: Wiring, examples: list[Example], site: Site | None
) -> Float[Tensor, "example part"]:
    found: dict[int, Tensor] = {}
    for attempt in model.batches(examples, "kept"):
        with attempt as rows:
            batch = [examples[row] for row in rows]
            found.update(zip(rows, _of_batch(model, wiring, batch, site), strict=True))
    return torch.stack(in_order(found))


def _of_batch(
    model: Model, wiring: Wiring, batch: list[Example], site: Site | None
) -> list[Tensor]:
    last, wanted = wiring.graph.stages[-1].stream, list(wiring.graph.source_points)
    if site is not None:
        wanted = list(site.names(model.layout).values())
    sequences, _ = sequences_of(batch)
    seen = model.record(sequences, [Site(name) for name in {*wanted, last}])
    rows, targets, positions, ids, signs = _terms(sequences, site)
    readouts = [sequences[row].readout for row in rows]
    read = {name: x[rows, positions][:, None] for name, x in seen.items()}
    direction, constant = _direction(wiring, widen(read[last]), ids, signs, readouts)
    parts = [_along(wiring, name, read[name], direction) for name in wanted]
    if site is None:
        biases = _along(wiring, last, _biases(wiring, read), direction)
        rest = _along(wiring, last, read[last], direction) - torch.cat(parts, 1).sum(1, True)
        parts += [biases + constant[:, None], rest - biases]

    terms, by_target = torch.cat(parts, dim=1).cpu(), []
    for row, sequence in enumerate(sequences):
        zeros, is_own = terms.new_zeros(len(sequence.targets), terms.shape[1]), rows == row
        by_target.append(zeros.index_add(0, targets[is_own], terms[is_own]).T)
    return list(map(Example.total, batch, less_foils(batch, by_target)))


def _terms(sequences: list[Example], site: Site | None) -> Tensor:
    """[5, term]: the row, target, position, id and sign of each logit that is read."""
    terms = []
    for row, sequence in enumerate(sequences):
        counted = torch.ones(len(sequence.targets), dtype=torch.bool)
        if site is not None:
            counted = torch.isin(sequence.read_positions, site.position_indices(sequence.whole))
        if not counted.any():
            raise MechattrError(
                f"{site} is not at a position that is read, so it has no direct effect. Position "
                "-1 predicts the first target."
            )
        for target in counted.nonzero()[:, 0].tolist():
            place = row, target, int(sequence.read_positions[target])
            terms.append((*place, sequence.targets[target], 1))
            if sequence.foils[target] != NO_FOIL:
                terms.append((*place, sequence.foils[target], -1))
    return torch.tensor(terms).T


def _direction(
    wiring: Wiring,
    stream: Float[Tensor, "term 1 d_model"],
    ids: Tensor,
    signs: Tensor,
    readouts: Sequence[Readout],
) -> tuple[Float[Tensor, "term 1 d_model"], Float[Tensor, "term"]]:
    """Each signed readout, as the product of the stream with a direction, plus a constant.

    A soft cap scales all that makes up a logit as it scales the logit.
    """
    norm, w_u = wiring.final_norm, wiring.w_u.to(stream)
    gain, scale = norm.gain.to(stream), norm.unit(stream)[1]
    offsets = norm.bias.to(stream) @ w_u + wiring.b_u.to(stream)
    raw = (norm.centred(stream) * scale * gain)[:, 0] @ w_u + offsets
    logits = wiring.capped(raw)
    weights = torch.nn.functional.one_hot(ids, raw.shape[1]).to(stream)
    entropies = stream.new_zeros(len(ids))
    for term, readout in enumerate(readouts):
        if readout != "logit":
            is_no_rival = weights[term].bool() & (readout == "log_odds")
            rivals = logits[term].masked_fill(is_no_rival, -torch.inf).softmax(dim=0)
            weights[term] -= rivals
            entropies[term] = torch.special.entr(rivals).sum()
    weights *= signs.to(stream)[:, None] * (logits / raw).where(raw != 0, 1)
    direction = norm.centred((weights @ w_u.T)[:, None] * gain) * scale
    return direction, weights @ offsets - signs.to(stream) * entropies


def _along(wiring: Wiring, name: str, x: Tensor, direction: Tensor) -> Float[Tensor, "term unit"]:
    if name in wiring.graph.source_points:
        return wiring.output(name, x).along(direction)[:, 0].to(direction)
    return (x.to(direction) * direction).sum(dim=-1)


def _biases(wiring: Wiring, read: dict[str, Tensor]) -> Float[Tensor, "term 1 d_model"]:
    """What the attention layers write that belongs to no head."""
    stream = widen(read[wiring.graph.stages[-1].stream])
    total = torch.zeros_like(stream)
    for layer, block in enumerate(wiring.blocks):
        z = widen(read[hook_name("z", layer)])
        written = block.b_o.to(z) * block.post_norm.gain.to(z) * block.post_scale(z)
        total += written.to(stream)
    return total
