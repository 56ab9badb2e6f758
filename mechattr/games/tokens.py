"""The game whose players are pieces of an example's text, and what stands in for absent ones."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, get_args

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example, Rival, Shortened
from mechattr.core.results import Attribution, Subject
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
from mechattr.games.game import Game, MaskMemory
from mechattr.interventions.edits import fill_tokens
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import widen
from mechattr.text import prompts
from mechattr.text.prompts import as_ids

Read = Callable[[Tensor], Tensor]
"""From [batch, target, vocab] logits to [batch, target] values."""


_ROLES = ("pad", "mask", "unk", "eos")
NEUTRAL: Final = "neutral"
"""Every method's and metric's default: a space in a decoder, and [MASK] in an encoder."""
_Named = Literal["mean", "zero", "space", "neutral", "pad", "mask", "unk", "eos"]
Baseline = _Named | int | Callable[..., Any]
"""The mean or zero embedding, a token by role or id, or `(model, example) -> [pos, d_model]`."""
Removal = Baseline | Literal["delete"]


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
        fill = None if baseline == "delete" else embeddings(model, example, baseline)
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


def source_units(example: Example, units: Units, context: str | None) -> Bool[Tensor, "unit"]:
    """The units of the user's text that touch `context`: a span's name, or a piece of the prompt.

    By default that is the span named "context", or with no such span all of the user's text.
    """
    inside = example.user_text
    if context is not None or "context" in example.spans:
        name = "context" if context is None else context
        first, stop = example.spans.get(name) or example.locate(name)
        positions = torch.arange(len(inside))
        inside = inside & (first <= positions) & (positions < stop)
    if not inside.any():
        raise MechattrError("The context is not in the user's text. Choose a part of the prompt.")
    return units.any(inside)


def likelihood(
    model: Model, example: Example, units: Units, playing: Bool[Tensor, "unit"], baseline: Removal
) -> MaskMemory:
    """From masks to the example's [batch, target] readouts, with each mask run only once."""
    game = TokenGame.of(model, example, units, playing, baseline)
    return MaskMemory(lambda masks: game(masks).double(), len(game.players))


def embeddings(
    model: Model, example: Example, baseline: Baseline, special: bool = False
) -> Float[Tensor, "pos d_model"]:
    """The baseline at each position. Unless `special`, BOS and the template keep their own."""
    return embeddings_of_each(model, [example], baseline, special)[0]


def embeddings_of_each(
    model: Model, examples: Sequence[Example], baseline: Baseline, special: bool = False
) -> list[Tensor]:
    shared = None if callable(baseline) else _vector(model, baseline)
    found = []
    for example in examples:
        own = model.embed_ids(example.tokens)
        given = baseline(model, example) if callable(baseline) else shared
        vectors = torch.as_tensor(given).detach().to(own)
        if vectors.shape not in ((), own.shape[1:], own.shape):
            raise MechattrError(
                f"The baseline has shape {list(vectors.shape)}; it must be "
                f"{list(own.shape[1:])} or {list(own.shape)}."
            )
        stays = torch.zeros_like(example.special) if special else example.special
        found.append(torch.where(stays[:, None].to(own.device), own, vectors))
    return found


def _vector(model: Model, baseline: Any) -> Tensor | float:
    processor = model.processor
    if baseline == NEUTRAL:
        baseline = _neutral(model)
    if baseline == "zero":
        return 0.0
    if baseline == "mean":
        chunks = torch.arange(processor.cfg.d_vocab).split(4096)
        return sum(widen(model.embed_ids(ids)).sum(0) for ids in chunks) / processor.cfg.d_vocab
    if baseline == "space":
        baseline = _space(processor.tokenizer)
    if isinstance(baseline, str):
        if baseline not in _ROLES:
            raise unknown("baseline", baseline, get_args(_Named))
        role, baseline = baseline, getattr(processor.tokenizer, f"{baseline}_token_id", None)
        if baseline is None:
            raise MechattrError(
                f"This model has no {role} token. Set `baseline` to 'mean', 'zero' or a token id."
            )
    return model.embed_ids(torch.tensor(as_ids(processor, baseline, "baseline")))[0]


def blank_token(model: Model) -> int:
    """The neutral token, for a changed prompt that must be spelled out, as the mean cannot be."""
    tokenizer = model.processor.tokenizer
    others = (getattr(tokenizer, f"{role}_token_id", None) for role in ("unk", "pad"))
    return next(id_ for id_ in (_neutral(model), *others, 0) if isinstance(id_, int))


def _neutral(model: Model) -> int | str:
    """The mean embedding stands in where the tokenizer has no such token."""
    tokenizer = model.processor.tokenizer
    token = _space(tokenizer) if model.is_causal else getattr(tokenizer, "mask_token_id", None)
    return token if isinstance(token, int) else "mean"


def _space(tokenizer: Any) -> int | str:
    """WordPiece has no token for a space, so padding stands in."""
    ids = [] if tokenizer is None else tokenizer.encode(" ", add_special_tokens=False)
    return ids[0] if ids else "pad"
