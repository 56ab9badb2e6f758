"""From the edits of a batch's rows to the hooks of one pass.

1. A `Batch` is rows of (example, variant), padded on the right.
2. `located` finds the rows and positions that each edit acts on.
3. `source_run` says which run of a counterfactual an edit takes its values from.
4. `hooks_for` lays out what differs by row before the pass, so that each edit is one operation.
5. Edits of a dictionary's features or of directions share one `Recoding` at their hook point.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Cache, Hook
from mechattr.core.address import Layout, NamedPoint
from mechattr.core.edges import Rerouting
from mechattr.core.edits import NO_EDITS, Edit, Intervention, Place
from mechattr.core.example import Example, Rival, Shortened
from mechattr.core.site import AllBut, Basis, Site, fit
from mechattr.runtime.state import ModelState
from mechattr.support.errors import MechattrError

SourceActivations = dict[tuple[Hashable, str], Tensor]
"""The activation at a hook point, in one run of a counterfactual."""


Apply = Callable[..., Tensor | None]
"""From a batch's activation and the `features` to edit along its last axis, to the new one."""


@dataclass(frozen=True, eq=False)
class Part:
    """The neighbouring rows of a batch that are variants of one example."""

    example: Example
    stop: int
    """Its tokens from here on are not fed."""
    reads: Sequence[int] | None = ()
    """The positions whose logits are wanted, rising. None is all of them."""
    edits: Intervention = NO_EDITS
    """They follow the view's."""
    variants: Sequence[int] = (0,)
    site: Site | None = None
    """What is read in place of the logits. None of its positions may be before the offset."""


@dataclass(frozen=True, eq=False)
class Batch:
    parts: Sequence[Part]
    offset: int = 0
    """The first position fed. The keys and values before it are in `cache`."""
    cache: Cache = None
    first_layer: int = 0
    """The first block run. Its input is `residual`."""
    residual: Tensor | None = None
    ids: Tensor | None = None
    """[row, pos] ids from position 0 on, in place of the examples' own."""
    sources: SourceActivations = field(default_factory=dict)
    """Activations of counterfactuals that have been recorded already."""

    @functools.cached_property
    def stop(self) -> int:
        return max(part.stop for part in self.parts)

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [len(part.variants) for part in self.parts]

    @functools.cached_property
    def rows(self) -> list[slice]:
        """The rows of each part."""
        cuts = itertools.accumulate(self.sizes, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(cuts)]

    @property
    def lengths(self) -> list[int]:
        return [part.stop for part in self.parts for _ in part.variants]

    @property
    def n_prompts(self) -> list[int]:
        return [part.example.n_prompt for part in self.parts for _ in part.variants]

    def tokens(self) -> Int[Tensor, "row pos"]:
        if self.ids is not None:
            return self.ids[:, self.offset :]
        fed = [part.example.tokens[self.offset : part.stop] for part in self.parts]
        return self._for_each_row(torch.nn.utils.rnn.pad_sequence(fed, batch_first=True))

    def reads(self) -> Int[Tensor, "row read"] | None:
        """Counted from `offset`. A row with fewer than the others is padded with 0."""
        if any(part.reads is None for part in self.parts):
            return None
        own = [self._own_reads(part) for part in self.parts]
        most = max(map(len, own))
        padded = [reads + [0] * (most - len(reads)) for reads in own]
        return self._for_each_row(torch.tensor(padded, dtype=torch.long))

    def split(self, logits: Tensor) -> list[Tensor]:
        """[row, read, vocab] logits, as each part's [variant, read, vocab] without the padding."""
        # Unlike a slice for each part, a split is one operation on the way back.
        counts = (len(self._own_reads(part)) for part in self.parts)
        pieces = zip(logits.split(self.sizes), counts, strict=True)
        return [piece if count == piece.shape[1] else piece[:, :count] for piece, count in pieces]

    def _own_reads(self, part: Part) -> list[int]:
        return [read - self.offset for read in part.reads or () if read >= self.offset]

    def _for_each_row(self, by_part: Tensor) -> Tensor:
        return by_part.repeat_interleave(torch.tensor(self.sizes), dim=0)


@dataclass(frozen=True, eq=False)
class Placement:
    """Where one edit acts in one part of a batch, or in several that are alike."""

    edit: Edit
    part: Part
    rows: slice
    positions: Int[Tensor, "pos"]
    """In the whole example."""
    order: Int[Tensor, "pos"]
    columns: Int[Tensor, "pos"]
    """The same positions in the pass."""
    run: int
    """Its place in the order of edits. Neighbouring edits of one dictionary share theirs."""

    @property
    def n_rows(self) -> int:
        return self.rows.stop - self.rows.start

    def place(
        self, model: ModelState, batch: Batch, name: str, layer: int, source: Tensor | None = None
    ) -> Place:
        return Place(
            name=name,
            layer=layer,
            example=self.part.example.whole,
            variants=torch.tensor(self.part.variants),
            positions=self.positions,
            order=self.order,
            keys=batch.stop,
            is_causal=model.is_causal,
            moved_to=getattr(self.part.example, "moved_to", None),
            source=source,
        )


def located(model: ModelState, batch: Batch) -> list[list[Placement]]:
    """Each edit's cells, in the order in which the edits act. Those that can share a hook do."""
    joined: dict[Any, list[Placement]] = collections.defaultdict(list)
    for part, rows in zip(batch.parts, batch.rows, strict=True):
        edits = (*model.intervention.edits, *part.edits.edits)
        for turn, (edit, run) in enumerate(zip(edits, _runs(model, edits), strict=True)):
            positions, moved = _followed(edit, part.example)
            if _skips_first(model, edit):
                moved = moved.where(positions > 0, -1)
            order = ((moved >= batch.offset) & (moved < part.stop)).nonzero()[:, 0]
            if len(order):
                columns = moved[order] - batch.offset
                placement = Placement(edit, part, rows, positions[order], order, columns, run)
                _add_or_merge(
                    joined[run, turn, edit.site, edit.change, edit.comes_first], placement
                )
    return [joined[key] for key in sorted(joined, key=lambda key: key[:2])]


def _skips_first(model: ModelState, edit: Edit) -> bool:
    """Steering adds the same wherever it acts, so it does not rest on the values there."""
    is_site = isinstance(edit.site, Site)
    return is_site and edit.kind != "steer" and cast(Site, edit.site).skips_first_position(model)


def _runs(model: ModelState, edits: Sequence[Edit]) -> list[int]:
    """Each edit's `run`. Those of one owner share it, until another edits their hook point."""
    layout, runs = model.layout, list(range(len(edits)))
    owners = [owner_of(edit) for edit in edits]
    latest: dict[object, int] = {}
    for turn, edit in enumerate(edits if any(owners) else ()):
        points = [layout.point(name) for name in edit.site.names(layout).values()]
        earlier = {runs[latest[point]] for point in points if point in latest}
        if owners[turn] and len(earlier) == 1 and owners[min(earlier)] == owners[turn]:
            runs[turn] = min(earlier)
        latest.update(dict.fromkeys(points, turn))
    return runs


def _add_or_merge(group: list[Placement], placement: Placement) -> None:
    """An edit of the model has one value for neighbouring parts of one example, so they merge."""
    last = group[-1] if group else None
    if (
        last is not None
        and last.edit is placement.edit
        and last.edit.variants is None
        and last.edit.source != "edited"
        and last.part.example is placement.part.example
        and last.part.stop == placement.part.stop
        and last.rows.stop == placement.rows.start
    ):
        group[-1] = dataclasses.replace(last, rows=slice(last.rows.start, placement.rows.stop))
    else:
        group.append(placement)


def _followed(edit: Edit, example: Example) -> tuple[Int[Tensor, "pos"], Int[Tensor, "pos"]]:
    """The positions that the edit names, and where they are in this sequence: -1 if gone."""
    site = Site("embed") if isinstance(edit.site, Rerouting) else edit.site
    if not isinstance(site, Site):
        every = torch.arange(len(example.tokens))
        return every, every
    positions = site.position_indices(example.whole)
    if isinstance(example, Rival) and edit.of_tokens:
        return positions, positions.where(positions < example.n_prompt, -1)
    if not isinstance(example, Shortened):
        return positions, positions
    moved = example.moved_to[positions]
    if site.positions is None and example.has_stand_in:
        moved[0] = 0  # A site at every position also covers the BOS of an emptied prompt.
    return positions, moved


@dataclass(frozen=True)
class SourceRun:
    prompt: Example = field(compare=False)
    which: Hashable
    """The same for every copy of the prompt, so that they share their passes."""
    under: tuple[Edit, ...] = ()
    first: bool = False
    """Each activation is taken before the edits at its own point, which then act on the patch."""
    answer: tuple[int, ...] = ()
    """The ids that follow the prompt."""
    asked_by: Example | None = field(default=None, compare=False)

    @functools.cached_property
    def example(self) -> Example:
        return self.prompt if self.asked_by is None else self.asked_by.swapped()


def source_run(model: ModelState, part: Part, edit: Edit) -> SourceRun | None:
    """None if the edit needs no counterfactual, or there is none. Patches do not act in it."""
    prompt = part.example.whole.counterfactual
    if edit.source is None or prompt is None:
        return None
    which = id(prompt.tokens), tuple(prompt.spans.items())
    if edit.source == "plain":
        return SourceRun(prompt, which)
    every = (*model.intervention.edits, *part.edits.edits)
    under = tuple(other for other in every if other.source is None and other.variants is None)
    if not isinstance(edit.site, Rerouting):
        return SourceRun(prompt, which, under, first=True)
    sequence = part.example if isinstance(part.example, Rival) else part.example.whole
    answer = tuple(sequence.tokens[sequence.n_prompt :].tolist())
    under = tuple(other for other in under if not other.of_tokens)
    return SourceRun(prompt, which, under, answer=answer, asked_by=sequence)


class _Value(NamedTuple):
    """What `change` is handed is `table`, or with `picks` those of its rows, as one row."""

    table: Tensor
    picks: Tensor | None = None

    def like(self, x: Tensor) -> Tensor:
        value = self.table.to(x) if self.table.is_floating_point() else self.table.to(x.device)
        return value if self.picks is None else value[self.picks.to(x.device)][None]


def hooks_for(
    model: ModelState,
    batch: Batch,
    group: list[Placement],
    sources: SourceActivations,
    keep_graph: bool,
    recodings: dict[object, "Recoding"],
) -> Iterator[Hook]:
    """Those of one group from `located`. It may join one of the pass's `recodings` instead."""
    layout, edit, site = model.layout, group[0].edit, group[0].edit.site
    # A patch that comes first still follows the taps, so no gradient passes through it.
    order = {"first": edit.comes_first, "last": edit.comes_first and edit.source is not None}
    for layer, name in site.names(layout).items():
        point = NamedPoint(name, layout.points[name])
        if not isinstance(site, Site):
            whole = functools.partial(_change_whole, edit, point)
            yield Hook(name, whole, first=edit.comes_first)
            continue
        # Values of other shapes cannot be laid side by side.
        alike = collections.defaultdict(list)
        for placement in group:
            values = _edit_values(model, batch, placement, name, layer, sources)
            values = [
                _on(model.device, value if keep_graph else value.detach()) for value in values
            ]
            alike[tuple((v.shape[2:], v.dtype) for v in values)].append((placement, values))
        steps = [_step(model, batch, point, members) for members in alike.values()]
        if site.basis is None:
            features = site.features and torch.tensor(site.feature_indices(layout)).to(model.device)
            for step in steps:
                yield Hook(name, functools.partial(step, features=features), **order)
            continue
        key = name, group[0].run, owner_of(edit)
        if key not in recodings:
            recodings[key] = Recoding(layout)
            yield Hook(name, recodings[key], **order)
        recodings[key].add(site, steps)


def _on(device: torch.device, value: Tensor) -> Tensor:
    has_no_room = device.type == "mps" and value.dtype == torch.float64
    return (value.float() if has_no_room else value).to(device)


def _change_whole(edit: Edit, point: NamedPoint, x: Tensor) -> Tensor | None:
    return edit.change(x, point)


def _edit_values(
    model: ModelState,
    batch: Batch,
    placement: Placement,
    name: str,
    layer: int,
    sources: SourceActivations,
) -> Sequence[Tensor]:
    edit, part = placement.edit, placement.part
    values: list[Tensor] = []
    if edit.values is not None:
        run = source_run(model, part, edit)
        source = None if run is None else sources[run, name]
        values += edit.values(placement.place(model, batch, name, layer, source))
    if isinstance(edit.site, AllBut):
        spared = edit.site.is_spared(model.layout, layer, part.example.whole)
        values.append(spared[None, placement.positions])
    return values


def _step(
    model: ModelState,
    batch: Batch,
    point: NamedPoint,
    members: list[tuple[Placement, list[Tensor]]],
) -> Apply:
    (first, own_values), *others = members
    edit, site, width = first.edit, first.edit.site, batch.stop - batch.offset
    assert isinstance(site, Site)
    values = _side_by_side(members) if others else [_Value(value) for value in own_values]

    asked = {"spans": _spans_in(first.part.example)} if edit.asks_spans else {}

    def changed(whole: Tensor, features: Tensor | None) -> Tensor | None:
        features = None if features is None else features.to(whole.device)
        old = whole if features is None else whole[..., features]
        given = [value.like(old) for value in values]
        spared = given.pop() if isinstance(site, AllBut) else None
        new = edit.change(old, point, *given, **asked)
        if new is None:
            return None
        new = fit(new, old, point.name)
        if spared is not None:
            new = torch.where(spared, old, new)
        return new if features is None else whole.index_copy(-1, features, new)

    covers_all = (
        first.n_rows == sum(batch.sizes) and len(first.columns) == width and site.heads is None
    )
    index = None
    if not (covers_all or (site.is_raw and site.positions is None)):
        heads = None if site.heads is None else site.head_indices(model.layout)
        index = _index([placement for placement, _ in members], heads)

    def applied(x: Tensor, features: Tensor | None) -> Tensor | None:
        if site.is_raw and site.positions is not None and x.shape[1] != width:
            raise MechattrError(
                f"{point.name} is {list(x.shape)}: its second axis is not positions."
            )
        old = site.by_position(x)
        new = changed(old if index is None else old[index], features)
        if new is None:
            return None
        if index is None:  # A copy, as the next hook may write in place, and `new` may be stored.
            return site.by_position(new).clone(memory_format=torch.contiguous_format)
        edited = x.clone()
        site.by_position(edited)[index] = new
        return edited

    def within_the_mask(x: Tensor, features: Tensor | None) -> Tensor | None:
        if (edited := applied(x, features)) is None:
            return None
        seen = _keys_seen(model, batch).to(x.device)
        is_hidden = torch.arange(x.shape[-1], device=x.device) >= seen
        if edit.kind == "function" and (is_hidden & (edited != x)).any():
            # It may have counted the hidden keys too, so each query is shown its own alone.
            for count in seen.unique().tolist():
                own = cast(Tensor, applied(x[..., :count], features))
                edited = torch.cat([own, x[..., count:]], dim=-1).where(seen == count, edited)
        if site.is_scores:  # A sliding window hides more.
            is_hidden = is_hidden | (x < torch.finfo(x.dtype).min / 2)
        return x.where(is_hidden, edited)

    return within_the_mask if site.has_keys and edit.keeps_mask else applied


def _spans_in(example: Example) -> dict[str, slice]:
    """Where each of the whole example's spans lies in this sequence, which may have deletions."""
    whole = example.whole
    spans = {"prompt": (0, whole.n_prompt), "target": (whole.n_prompt, len(whole.tokens))}
    cuts = list(range(len(whole.tokens) + 1))
    if isinstance(example, Shortened):
        kept = (example.moved_to >= 0).tolist()
        cuts = list(itertools.accumulate(kept, initial=int(example.has_stand_in)))
    return {
        name: slice(cuts[first], cuts[stop])
        for name, (first, stop) in (spans | dict(whole.spans)).items()
    }


def _keys_seen(model: ModelState, batch: Batch) -> Tensor:
    """How many of the first keys each query sees. It broadcasts to [row, head, query, key]."""
    if model.is_causal:
        return torch.arange(batch.offset + 1, batch.stop + 1)[:, None]
    return torch.tensor(batch.lengths)[:, None, None, None]


def _index(members: Sequence[Placement], heads: list[int] | None) -> tuple[Any, ...]:
    """Into [row, pos, head, ...]. One part gives [variant, pos, ...], several [1, cell, ...]."""
    rows: Any
    columns: Any
    if len(members) > 1:
        pairs = [
            torch.cartesian_prod(
                torch.arange(placement.rows.start, placement.rows.stop), placement.columns
            )
            for placement in members
        ]
        rows, columns = torch.cat(pairs).T[:, None]
        if heads is None:
            return rows, columns
        return rows[..., None], columns[..., None], torch.tensor(heads)
    rows, columns = members[0].rows, members[0].columns
    if bool((columns.diff() == 1).all()):
        columns = slice(int(columns[0]), int(columns[-1]) + 1)
    elif heads is not None:
        columns = columns[:, None]
    return (rows, columns) if heads is None else (rows, columns, torch.tensor(heads))


def _side_by_side(members: list[tuple[Placement, list[Tensor]]]) -> list[_Value]:
    """A value that variants or positions share is stored once, and repeated by the index."""
    joined = []
    for column in zip(*(values for _, values in members), strict=True):
        indices, stored = [], 0
        for (placement, _), value in zip(members, column, strict=True):
            own = stored + torch.arange(value.shape[:2].numel()).view(value.shape[:2])
            indices.append(own.expand(placement.n_rows, len(placement.columns)).flatten())
            stored += own.numel()
        table = torch.cat([value.flatten(0, 1) for value in column])
        joined.append(_Value(table, torch.cat(indices).to(table.device)))
    return joined


def owner_of(edit: Edit) -> Hashable:
    """Neighbouring edits with the same owner share one `Recoding`. None is an edit of no basis."""
    if (basis := getattr(edit.site, "basis", None)) is None:
        return None
    sets_a_direction = basis.role == "direction" and edit.kind not in ("steer", "function")
    return ("directions", basis.heads) if sets_a_direction else basis.owner, edit.comes_first


class Recoding:
    """The edits of a dictionary's features, its error or a direction, at one hook point.

    The activation is encoded once, before all of them, and only the difference is decoded and
    added. So the error term is kept, and ablating two features in turn is ablating both. Directions
    that are set to values are solved for together, since a shift along one moves any that leans on
    it.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.steps: dict[Basis, list[tuple[list[int] | None, Apply]]] = collections.defaultdict(
            list
        )

    def add(self, site: Site, steps: Sequence[Apply]) -> None:
        assert site.basis is not None
        features = None if site.features is None else site.feature_indices(self.layout)
        basis = site.basis
        if basis.role == "direction":  # `Direction.at` makes copies, whose edits follow in turn.
            basis = next((own for own in self.steps if own.digest() == basis.digest()), basis)
        self.steps[basis] += [(features, step) for step in steps]

    def __call__(self, x: Tensor) -> Tensor:
        owner = next(iter(self.steps)).owner
        vectors = owner.vectors(x)
        shifts = [self._shift(basis, vectors, x.shape[:2]) for basis in self.steps]
        if owner.role == "direction" and len(shifts) > 1:
            each = [
                basis.shift(vectors[:1], None, torch.eye(basis.size(vectors.shape[1])).to(vectors))
                for basis in self.steps
            ]
            units = torch.cat(each)
            changes = torch.cat([x @ own.T for x, own in zip(shifts, each, strict=True)], dim=1)
            return owner.shifted(x, _along_each(units, changes) @ units)
        return owner.shifted(x, torch.stack(shifts).sum(dim=0))

    def _shift(self, basis: Basis, vectors: Tensor, cells: torch.Size) -> Tensor:
        """Only the features that some edit names are held."""
        steps, chosen = self.steps[basis], None
        if all(features for features, _ in steps):
            named = [feature for features, _ in steps for feature in features or ()]
            chosen = torch.tensor(named).unique().to(vectors.device)
        new = old = basis.read(vectors, chosen).unflatten(0, cells)
        for features, step in steps:
            own = None if features is None else torch.tensor(features, device=vectors.device)
            if own is not None and chosen is not None:
                own = torch.searchsorted(chosen, own)
            edited = step(new, own)
            new = new if edited is None else edited
        return basis.shift(vectors, chosen, (new - old).flatten(0, 1))


def _along_each(
    units: Float[Tensor, "direction width"], changes: Float[Tensor, "cell direction"]
) -> Float[Tensor, "cell direction"]:
    """How far to move along each direction, so that those edited at a cell change as asked."""
    gram = units @ units.T
    patterns, which = (changes != 0).unique(dim=0, return_inverse=True)
    both = patterns[:, :, None] & patterns[:, None]
    inverses = torch.linalg.pinv(gram.where(both, torch.eye(len(gram)).to(gram)), hermitian=True)
    return (inverses[which] @ changes[..., None])[..., 0]
