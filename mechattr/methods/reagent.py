"""ReAGent (Zhao and Shan, arXiv 2402.00794), and where its replacement tokens come from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.adapters.loading import load_masked_lm
from mechattr.core.example import Example, require_prediction
from mechattr.core.results import Attribution
from mechattr.core.sweeps import Sweep, pending, target_logits
from mechattr.games.tokens import TokenGame, token_game
from mechattr.interventions.edits import replace_embeddings
from mechattr.methods.base import method
from mechattr.methods.perturbation import Players
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import require_few_masks, stream, widen
from mechattr.support.settings import Count, Settings, Share
from mechattr.text.prompts import special_ids


def uniform_tokens(
    model: Model, example: Example, replaced: Bool[Tensor, "batch pos"], rng: torch.Generator
) -> Int[Tensor, "batch pos"]:
    """Any token that is not special, each as likely as the others."""
    processor = model.processor
    # The embedding may have spare rows that no token uses.
    allowed = torch.ones(len(processor.tokenizer or range(processor.cfg.d_vocab)), dtype=torch.bool)
    allowed[sorted(special_ids(processor))] = False
    ids = allowed[: processor.cfg.d_vocab].nonzero()[:, 0]
    return ids[torch.randint(len(ids), replaced.shape, generator=rng)]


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


@dataclass(frozen=True)
class MaskedLM(Settings):
    """Replacements sampled from a masked language model, as in the ReAGent paper.

    It sees the user's text with the replaced tokens masked, and no further than the last of them
    into the output. It chooses among its words that are one token for the explained model too, so
    the length never changes; a word's leading space is kept.
    """

    name: str = "FacebookAI/roberta-base"

    def __call__(
        self,
        model: Model,
        example: Example,
        replaced: Bool[Tensor, "batch pos"],
        rng: torch.Generator,
    ) -> Int[Tensor, "batch pos"]:
        filler, tokenizer = load_masked_lm(self.name)
        theirs = model.processor.tokenizer
        if theirs is None:
            raise MechattrError("MaskedLM needs the explained model to have a tokenizer.")
        ids = example.tokens.repeat(len(replaced), 1)
        for row, mask in zip(ids, replaced, strict=True):
            positions = mask.nonzero()[:, 0].tolist()
            if not positions:
                continue
            inputs = tokenizer(
                _masked_text(example, positions, tokenizer.mask_token),
                return_tensors="pt",
                verbose=False,
            )
            limit = min(tokenizer.model_max_length, filler.config.max_position_embeddings)
            if (length := inputs["input_ids"].shape[1]) > limit:
                raise MechattrError(
                    f"The text has {length} tokens for {self.name}, which takes {limit}. Use a "
                    "longer masked model, or the default sampler."
                )
            with torch.no_grad():
                logits = filler(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]
            for position, scores in zip(positions, logits, strict=True):
                own, shared = _shared_words(
                    tokenizer, theirs, example.labels[position][:1].isspace()
                )
                row[position] = shared[torch.multinomial(scores[own].softmax(-1), 1, generator=rng)]
        return ids


def _masked_text(example: Example, positions: list[int], mask: str) -> str:
    pieces, cursor = [], 0
    for position in range(max(example.n_prompt, positions[-1] + 1)):
        start, end = example.offsets[position]
        piece = example.text[max(start, cursor) : end]
        if position in positions:
            pieces.append(f" {mask}" if piece[:1].isspace() else mask)
        elif not example.special[position]:
            pieces.append(piece.replace(mask, ""))
        cursor = max(cursor, end)
    return "".join(pieces)


@functools.lru_cache(maxsize=4)
def _shared_words(filler: Any, explained: Any, spaced: bool) -> tuple[Tensor, Tensor]:
    """The ids, in both vocabularies, of the filler's entries that are one token in the other."""
    skipped = set(filler.all_special_ids)
    own = [id_ for id_ in range(len(filler)) if id_ not in skipped]
    words = [text.strip() for text in filler.batch_decode([[id_] for id_ in own])]
    if spaced:
        words = [f" {word}" for word in words]
    encoded = explained(words, add_special_tokens=False)["input_ids"]
    marks = set(explained.all_special_ids)
    pairs = [
        (id_, ids[0])
        for id_, word, ids in zip(own, words, encoded, strict=True)
        if word and "\ufffd" not in word and len(ids) == 1 and ids[0] not in marks
    ]
    if not pairs:
        raise MechattrError("The masked model shares no token with this model. Choose another.")
    return torch.tensor(pairs).unbind(dim=1)  # type: ignore[return-value]
