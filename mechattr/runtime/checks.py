"""What every method and metric asks before it starts."""

from collections.abc import Callable, Iterable, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.core.edits import NO_EDITS, Intervention, Reach
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.core.sweeps import Sweep, whole_logits
from mechattr.runtime import passes
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.state import ModelState
from mechattr.runtime.sweeps import run
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import MOST_CELLS, widen
from mechattr.text.prompts import is_spelled_alike


def require_model(model: object) -> None:
    if not isinstance(model, ModelState):
        raise MechattrError(
            f"Expected an ma.Model first, not a {type(model).__name__}. Wrap a TransformerLens "
            "model with ma.Model(hooked)."
        )


def check(model: ModelState, example: Example) -> None:
    """Raise unless the model, with its hooks, can explain `example` by teacher forcing."""
    require_model(model)
    if isinstance(example, Example) and example.owner and not example.targets:
        raise MechattrError(
            "A counterfactual is only a prompt. To explain it, use example.swapped(), which has "
            "the example's target."
        )
    if not isinstance(example, Example) or not example.targets:
        raise MechattrError(
            f"Expected an example with a target, not {example!r}. Make one with "
            "model.generate(prompt) or model.example(prompt, target=...)."
        )
    example.require_runnable()
    require_own(model, example)
    check_edits(model, example)
    if example.readout_site is not None:
        check_site(model, [example], example.readout_site)
        _require_in_its_stack(model, example, example.readout_site, example.read_positions, all)


def _require_in_its_stack(
    model: ModelState,
    example: Example,
    site: Site,
    positions: Int[Tensor, "pos"],
    enough: Callable[[Iterable[bool]], bool] = any,
) -> None:
    """An encoder's layers have only the source's positions, and a decoder's only the answer's."""
    if not model.has_encoder or site.is_raw or site.kind == "embed":
        return
    in_source = (positions < example.n_prompt).tolist()
    in_answer = (positions >= example.n_prompt - len(model.processor.start)).tolist()
    count, is_of_source = model.layout.n_encoder_layers, site.kind in ("cross_k", "cross_v")
    layers = site.names(model.layout)
    if not any(enough(in_source if is_of_source or n < count else in_answer) for n in layers):
        raise MechattrError(
            f"{site} has nothing at positions {positions.tolist()}. Layers 0 to {count - 1} are "
            "the encoder's, and have the source's positions. The others have -1 and the answer's."
        )


def check_site(model: ModelState, examples: Sequence[Example], site: Site) -> None:
    """Raise unless the model has it. A dictionary is also measured, the first time."""
    model.require_neurons(site)
    site.names(model.layout)
    if site.basis is not None:
        site.basis.vet(model, examples)


def where_it_fits(model: ModelState, site: Site) -> Site:
    """Without the first position, if the site names none and its dictionary misfires there."""
    if not site.skips_first_position(model):
        return site
    return site.at_positions("after_first" if site.positions is None else "prompt_after_first")


def require_own(model: ModelState, example: Example) -> None:
    adapter = model.adapter
    outputs = len(adapter.cfg.classes) if adapter.is_classifier else adapter.cfg.d_vocab
    read = example.targets + example.foils + example.target_set + example.foil_set
    if (
        (example.targets and example.is_classification != adapter.is_classifier)
        or int(example.tokens.max()) >= adapter.cfg.d_vocab
        or max(read, default=0) >= outputs
        or (example.targets and example.head != adapter.processor.head)
        or (example.text and example.has_encoder != adapter.has_encoder)
        or not is_spelled_alike(adapter.processor, example)
    ):
        raise MechattrError("This example was made by another model. Make it with this one.")
    length = adapter.processor.input_length(example)
    adapter.processor.check_fits(length, "The example", example.n_prompt)


def check_edits(model: ModelState, example: Example, more: Intervention = NO_EDITS) -> None:
    """Raise unless the edits can act on the example: the model's own, or else `more`."""
    for edit in (more if more.edits else model.intervention).edits:
        if isinstance(edit.site, Site):
            edit.site.require_seen(example)
            if model.has_encoder:
                positions = edit.site.position_indices(example)
                _require_in_its_stack(model, example, edit.site, positions)
            if edit.site.basis is not None:
                edit.site.basis.vet(model, [example])
    reach = more.reach if more.edits else model.reach
    if reach > Reach.POSITION and not model.is_classifier:
        _check_causal(model.with_edits(model.intervention + more), example)


def _check_causal(model: ModelState, example: Example) -> None:
    forced = run(model, [Sweep(example, read=whole_logits)])[0][0]
    tolerance = max(2e-3, 8 * torch.finfo(forced.dtype).eps * float(forced.abs().max()))
    for target in {0, len(forced) - 1}:
        read = int(example.predicting_positions[target])
        try:
            with torch.no_grad():
                step = passes.run(model, Batch([Part(example, read + 1, [read])]))
        except (IndexError, RuntimeError, MechattrError):
            return  # The hook fits the whole sequence only, so that is its one meaning.
        gap = widen(step[0, 0]).log_softmax(-1) - widen(forced[target]).log_softmax(-1)
        if gap.abs().max() > tolerance:
            raise MechattrError(
                "Under these hooks teacher forcing does not reproduce generation: "
                f"log-probabilities differ by {float(gap.abs().max()):.3g}. A hook is random "
                "or depends on the sequence's length, as `x[:, -1] += v` does. Name positions "
                "instead, as in ma.steer(ma.Site(..., positions=[-1]), v)."
            )


def require_room(model: ModelState, examples: Sequence[Example], site: Site, advice: str) -> None:
    """A dictionary's features, held with all their zeros, can be far larger than the model."""
    if not site.is_sparse:
        return
    most = max(len(model.fed_positions(example, site)) for example in examples)
    count = len(examples) * most * len(site.feature_indices(model.layout))
    if count > MOST_CELLS:
        raise MechattrError(
            f"{site} has {count:,} values in these examples, and the limit is {MOST_CELLS:,}. "
            f"{advice}"
        )


def require_one_shape(model: ModelState, examples: Sequence[Example], site: Site) -> None:
    counts = {len(model.fed_positions(example, site)) for example in examples}
    lengths = {model.processor.input_length(example) for example in examples}
    if len(counts) > 1:
        problem = f"{min(counts)} positions in one example and {max(counts)} in another"
    elif site.has_keys and len(lengths) > 1:
        problem = f"{min(lengths)} keys in one example and {max(lengths)} in another"
    else:
        return
    raise MechattrError(
        f"{site} has {problem}. Name positions that they all have, such as [-1] or a span, or give "
        "pad=True to fill the shorter ones with zeros at the end."
    )
