"""ReAGent (Zhao and Shan, arXiv 2402.00794)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example, require_prediction
from mechattr.core.sweeps import Sweep, pending, target_logits
from mechattr.games.method import Players
from mechattr.games.tokens import TokenGame, token_game
from mechattr.interventions.embeddings import replace_embeddings
from mechattr.methods.base import method
from mechattr.methods.samplers import uniform_tokens
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.limits import require_few_masks
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream
from mechattr.support.settings import Count, Settings, Share


@dataclass(frozen=True, kw_only=True)
class ReAGent(Settings):
    """Importance learned by replacing random players and watching the target's probability.

    At each step a probe replaces a share `rate` of the players and moves their logits by the drop.
    It stops once its top `keep` players alone hold the target among the `top_k` predictions. The
    score is the mean softmax of the probes that stopped, or of all, with a flag, if none did.

    `sampler(model, example, replaced [batch, pos], generator)` gives [batch, pos] ids to put there.
    """

    rate: Share = 0.3
    keep: Count = 5
    top_k: Count = 3
    steps: Count = 200
    probes: Count = 8
    sampler: Callable[..., Any] = uniform_tokens
    units: Players = None
    seed: int = 0

    @classmethod
    def inseq(cls) -> "ReAGent":
        """The settings of the comparison in arXiv 2601.03089, with our default sampler."""
        return cls(rate=0.25, keep=3, steps=32, probes=2)

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        require_few_masks(self.probes, len(example.tokens), "probes")
        require_prediction(example)
        # The game only lays out the players: its readout is never taken.
        plain = example.reading("probability")
        game = token_game(model, plain, self.units, baseline="zero", output=True)
        clean = widen(model.run(target_logits(example))).softmax(dim=-1).cpu()
        scores, converged = torch.zeros(len(clean), len(game.players)), []
        for target, seen in enumerate(progress("targets", game.seen)):
            importance, stopped = torch.ones(seen), True
            if seen > 1:
                importance, stopped = self._probe(model, game, target, clean[target])
            scores[target, :seen] = importance
            converged.append(stopped)
        result = game.attribution(scores, converged=converged)
        result.example = example
        if not all(converged):
            result.flags += (
                f"no probe stopped for {converged.count(False)} of {len(converged)} targets",
            )
        return result

    def _probe(
        self, model: Model, game: TokenGame, target: int, clean: Float[Tensor, "vocab"]
    ) -> tuple[Float[Tensor, "player"], bool]:
        n, wanted = game.seen[target], list(game.example.target_sets[target])
        rng = stream("reagent", self.seed, target)
        # Keeping every player, or accepting every class, would stop a probe at once.
        keep, top_k = min(self.keep, n - 1), min(self.top_k, len(clean) - 1)
        logits = torch.rand(self.probes, n, generator=rng)
        active = torch.arange(self.probes)
        for _ in progress("steps", range(self.steps)):
            replaced = torch.rand(len(active), n, generator=rng) < self.rate
            after, _ = self._replacing(model, game, target, replaced, rng)
            logits[active] += update(clean[wanted].sum().float() - after, replaced)
            rest = logits[active].argsort(descending=True).argsort() >= keep
            _, rank = self._replacing(model, game, target, rest, rng)
            active = active[rank >= top_k]
            if not len(active):
                break
        stopped = ~torch.isin(torch.arange(self.probes), active)
        counted = logits[stopped] if stopped.any() else logits
        return counted.softmax(dim=1).mean(dim=0), bool(stopped.any())

    def _replacing(
        self,
        model: Model,
        game: TokenGame,
        target: int,
        players: Bool[Tensor, "probe player"],
        rng: torch.Generator,
    ) -> tuple[Float[Tensor, "probe"], Float[Tensor, "probe"]]:
        """The target's probability and rank (last among ties) when these players are resampled."""
        example = game.example
        units = players.new_zeros(len(players), len(game.units))
        units[:, game.columns[: players.shape[1]]] = players
        replaced = units[:, game.units.owners] & ~example.special & example.visible[target]
        drawn = torch.as_tensor(self.sampler(model, example, replaced, rng)).cpu()
        if drawn.shape != replaced.shape:
            raise MechattrError(
                f"The sampler gave {list(drawn.shape)} ids, not {list(replaced.shape)}."
            )
        ids = drawn.where(replaced, example.tokens)

        def embedded(variants: Tensor, positions: Tensor) -> list[Tensor]:
            return [model.embed_ids(ids[variants[:, None], positions])]

        def read(logits: Tensor) -> Tensor:
            p = widen(logits[:, 0]).softmax(dim=-1)
            own = p[:, list(example.target_sets[target])]
            best = own.amax(dim=-1, keepdim=True)
            rank = (p >= best).sum(dim=-1) - (own >= best).sum(dim=-1)
            return torch.stack([own.sum(dim=-1), rank], dim=1).float()

        start = game.units.cuts[game.columns[0]]
        edits = replace_embeddings(embedded, len(ids), torch.tensor([start]))
        found = model.run(pending(Sweep(example, edits, read, slice(target, target + 1)))).cpu()
        return found[:, 0], found[:, 1]


def update(
    drop: Float[Tensor, "probe"], replaced: Bool[Tensor, "probe player"]
) -> Float[Tensor, "probe player"]:
    """log((1 + d) / (1 - d)) for the players replaced, and its negative for the rest."""
    step = 2 * drop.clamp(-1 + 1e-6, 1 - 1e-6).atanh()[:, None]
    return step.where(replaced, -step)
