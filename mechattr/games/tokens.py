"""The game whose players are pieces of an example's text."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example, Rival, Shortened
from mechattr.core.subject import Subject
from mechattr.core.sweeps import (
    ALL,
    Pending,
    Sweep,
    clean_run,
    contrast,
    pending,
    readout_of,
    together,
)
from mechattr.core.units import Grouping, Units, group, named_runs, words
from mechattr.games import baselines
from mechattr.games.baselines import NEUTRAL, Removal
from mechattr.games.game import Game
from mechattr.interventions.embeddings import fill_tokens
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.text import prompts

Read = Callable[[Tensor], Tensor]
"""From [batch, target, vocab] logits to [batch, target] values."""


def token_game(
    model: Model,
    example: Example,
    units: Grouping = words,
    *,
    baseline: Removal = NEUTRAL,
    output: bool = False,
) -> "TokenGame":
    """The example's readout when only some of its words, sentences or spans are present.

    With `units=None` the players are tokens. An absent one becomes `baseline`, and "delete" closes
    the gap. Players are the user's text, and with `output` also the target tokens that later
    targets see. Named spans are the only players; the rest stays.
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
    return TokenGame.of(model, example, grouped, playing, baseline)


class TokenGame(Game):
    """One teacher-forced pass per mask gives the value of every target."""

    def __init__(
        self,
        model: Model,
        example: Example,
        units: Units,
        playing: Bool[Tensor, "unit"],
        fill: Tensor | None,
        clean: Tensor | None,
    ) -> None:
        self.model, self.example, self.units = model, example, units
        self.columns, self.fill, self.clean = playing.nonzero()[:, 0], fill, clean
        super().__init__(self.values, [units.labels[column] for column in self.columns])

    @classmethod
    def of(
        cls,
        model: Model,
        example: Example,
        units: Units,
        playing: Bool[Tensor, "unit"],
        baseline: Removal,
    ) -> "TokenGame":
        """It runs the clean pass, if the readout is measured from that."""
        fill = None if baseline == "delete" else baselines.embeddings(model, example, baseline)
        return cls(model, example, units, playing, fill, model.run(clean_run(example)))

    @property
    def subject(self) -> Subject:
        return Subject(self.model.origin(), self.example)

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
        self, masks: Bool[Tensor, "batch player"], targets: slice = ALL, read: Read | None = None
    ) -> Float[Tensor, "batch target"]:
        """`read` takes the place of the example's readout."""
        return self.model.run(self.plan(masks, targets, read)).cpu()

    def plan(
        self, masks: Bool[Tensor, "batch player"], targets: slice = ALL, read: Read | None = None
    ) -> Pending[Tensor]:
        """`values`, waiting to share its batches with others."""
        present = masks.new_ones(len(masks), len(self.units))
        present[:, self.columns] = masks
        kept = present[:, self.units.owners] | self.example.special

        def of(sequence: Example, targets: slice) -> Pending[Tensor]:
            reader = read or readout_of(sequence, targets, self.clean)
            if self.fill is not None:
                return pending(Sweep(sequence, fill_tokens(self.fill, ~kept), reader, targets))
            sweeps = (self._with_deletions(sequence, row, targets, reader) for row in kept)
            return together(map(pending, sweeps)).then(torch.cat)

        return of(self.example, targets) if read else contrast(self.example, targets, of)

    def _mean(self, values: Float[Tensor, "batch target"]) -> Float[Tensor, "batch"]:
        return self.example.total(values) / values.shape[1]

    def _with_deletions(
        self, sequence: Example, kept: Bool[Tensor, "pos"], targets: slice, read: Read | None
    ) -> Sweep:
        if isinstance(sequence, Rival):  # The foil's tokens are not players.
            kept = torch.cat([kept[: sequence.n_prompt], kept.new_ones(len(sequence.targets))])
        ids = sequence.tokens[kept].tolist()
        preceding = torch.nn.functional.pad(kept.cumsum(dim=0), (1, 0))
        is_emptied = not preceding[sequence.n_prompt]
        if is_emptied:
            # A model cannot be run on nothing: its BOS stands for the empty prompt.
            if (bos := getattr(self.model.processor.tokenizer, "bos_token_id", None)) is None:
                raise MechattrError("Deletion left no token, and there is no BOS. Use a baseline.")
            ids, preceding = [bos, *ids], preceding + 1
        n_prompt = int(preceding[sequence.n_prompt])
        short = Shortened(
            **vars(prompts.bare(ids[:n_prompt], ids[n_prompt:])),
            original=sequence.whole,
            moved_to=preceding[:-1].where(kept, -1),
            has_stand_in=is_emptied,
        )
        reads = preceding[sequence.read_positions[targets] + 1] - 1
        # A site's own token may be gone, with all before it. Its value is then 0.
        return Sweep(short, read=read, at=reads.clamp(min=0).tolist())
