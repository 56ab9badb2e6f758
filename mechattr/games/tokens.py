"""The game whose players are pieces of an example's text."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core import prompts
from mechattr.core.attribution import Attribution
from mechattr.core.backend import Hook
from mechattr.core.batches import read_each
from mechattr.core.checks import check, explained
from mechattr.core.engine import ALL
from mechattr.core.example import NO_FOIL, Example, Shortened
from mechattr.core.model import Model
from mechattr.core.site import EMBED
from mechattr.core.units import Units, group, named_runs
from mechattr.games import baselines
from mechattr.games.game import Game
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite


def token_game(
    model: Model, example: Example, units: Any = None, *, baseline: Any = None, output: bool = False
) -> "TokenGame":
    """The example's readout when only some of its tokens, words, sentences or spans are present.

    The others become `baseline`: [MASK] in a classifier and the mean embedding in a decoder, unless
    it is given; "delete" closes the gaps. Players are the user's text, and with `output` also the
    target tokens that later targets see. Named spans are the only players; the rest stays.
    """
    check(model, example)
    grouped = group(example, units)
    if units is None or callable(units):
        playing = grouped.any(
            ~example.special & example.visible[-1] if output else example.user_text
        )
    else:
        named = named_runs(example, units)
        playing = torch.tensor([run in named for run in grouped.runs])
    baseline = baselines.by_model(model, baseline, classifier="mask", decoder="mean")
    return TokenGame(model, explained(model, example), grouped, playing, baseline)


class TokenGame(Game):
    """One teacher-forced pass per mask gives the value of every target."""

    def __init__(
        self,
        model: Model,
        example: Example,
        units: Units,
        playing: Bool[Tensor, "unit"],
        baseline: Any,
    ) -> None:
        self.engine, self.example, self.units = model.engine, example, units
        self.columns, self.read = playing.nonzero()[:, 0], model.engine.reader(example)
        self.fill = None if baseline == "delete" else baselines.embeddings(model, example, baseline)
        super().__init__(self.values, [units.labels[column] for column in self.columns])

    @property
    def seen(self) -> list[int]:
        """How many players each target can see. They are always the first ones."""
        starts = torch.tensor(self.units.cuts)[self.columns]
        return self.example.visible[:, starts].sum(dim=1).tolist()

    def attribution(self, scores: Float[Tensor, "target player"], **checks: Any) -> Attribution:
        """Scores on players as an attribution, with 0 for the units that do not play."""
        visible = torch.arange(len(self.players)) < torch.tensor(self.seen)[:, None]
        whole = scores.new_zeros(len(scores), len(self.units))
        whole[:, self.columns] = scores * visible
        return Attribution(self.example, whole, columns=self.units, checks=checks)

    def values(
        self,
        masks: Bool[Tensor, "batch player"],
        targets: slice = ALL,
        read: Callable[[Tensor], Tensor] | None = None,
    ) -> Float[Tensor, "batch target"]:
        """`read` turns the targets' logits into values, in place of the example's readout."""
        example, fill = self.example, self.fill
        read = read or functools.partial(self.read, targets=targets)
        present = masks.new_ones(len(masks), len(self.units))
        present[:, self.columns] = masks
        kept = present[:, self.units.owners] | example.special
        if fill is None:
            return self._with_deletions(kept, targets, read)

        def vary(rows: slice, fed: slice) -> list[Hook]:
            def replace(x: Tensor) -> Tensor:
                return torch.where(kept[rows, fed, None].to(x.device), x, fill[fed].to(x))

            return [Hook(EMBED, replace, first=True)]

        start = kept.cumprod(dim=1).sum(dim=1)
        return self.engine.sweep(
            example, len(kept), vary, lambda logits, _: read(logits), targets=targets, start=start
        )

    def _mean(self, values: Float[Tensor, "batch target"]) -> Float[Tensor, "batch"]:
        return self.example.total(values) / self.example.total(torch.ones_like(values))

    def _with_deletions(
        self, kept: Bool[Tensor, "batch pos"], targets: slice, read: Callable[[Tensor], Tensor]
    ) -> Tensor:
        example = self.example
        shortened = [self._shortened(row) for row in kept]
        reads = [moved[example.read_positions[targets] + 1] - 1 for _, moved in shortened]
        examples = [short for short, _ in shortened]
        values = read_each(self.engine, examples, reads, lambda _, x: read(x))
        return finite(torch.stack(values))

    def _shortened(self, kept: Bool[Tensor, "pos"]) -> tuple[Example, Tensor]:
        """The example without some tokens, and how many tokens now precede each old position."""
        example, backend = self.example, self.engine.backend
        ids = example.tokens[kept].tolist()
        moved = torch.nn.functional.pad(kept.cumsum(dim=0), (1, 0))
        is_emptied = not moved[example.n_prompt]
        if is_emptied:
            # A model cannot be run on nothing: its BOS stands for the empty prompt.
            if (bos := getattr(backend.tokenizer, "bos_token_id", None)) is None:
                raise MechattrError("Deletion left no token, and there is no BOS. Use a baseline.")
            ids, moved = [bos, *ids], moved + 1
        n_prompt = int(moved[example.n_prompt])
        rest = tuple(ids[n_prompt:])
        fields = vars(prompts.bare(ids)) | {
            "n_prompt": n_prompt,
            "targets": rest,
            "foils": (NO_FOIL,) * len(rest),
            "target_labels": ("",) * len(rest),
        }
        moved_to = moved[:-1].where(kept, -1)
        short = Shortened(**fields, original=example, moved_to=moved_to, has_stand_in=is_emptied)
        return short, moved
