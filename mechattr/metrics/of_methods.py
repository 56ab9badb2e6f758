"""Metrics that judge a method: `(model, method, example) -> Score`.

Specificity asks whether an explanation is of this answer, and Cost what it spends. The stabilities
ask whether the method says the same thing twice. For them, scores are summed into the words of the
user's text and compared target by target. The value is the mean Spearman correlation, and
`details["jaccard"]` is the mean overlap of the top fifth of the words.
"""

import dataclasses
import difflib
import itertools
import math
import re
import statistics
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
import scipy  # It loads `stats` on first use.
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mechattr.core.example import NO_FOIL, Example
from mechattr.core.readouts import readout_name, reads_tokens
from mechattr.core.results import Attribution, Score
from mechattr.core.sweeps import target_logits
from mechattr.games.tokens import Removal
from mechattr.methods.base import Method, attribute, attribute_one
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.gradient import GradientMethod
from mechattr.metrics.base import by_word, mean, ranks, require_method
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Settings, Share, describe, has_setting, with_settings
from mechattr.text import prompts, targets
from mechattr.text.prompts import special_ids

TOO_ALIKE = 0.8
"""From this correlation up, an explanation is flagged."""
_FEWEST_UNITS = 3


# Model-labelled pairs of words with no sentiment of their own.
_PAIRS = (
    ("film", "movie"),
    ("films", "movies"),
    ("story", "tale"),
    ("viewers", "audiences"),
    ("maybe", "perhaps"),
    ("though", "although"),
    ("someone", "somebody"),
    ("this", "that"),
)
_SWAPS = dict(_PAIRS) | {second: first for first, second in _PAIRS if first != "this"}


@dataclass(frozen=True, kw_only=True)
class Specificity(Settings):
    """How alike the explanations of the target and of unrelated `answers` are. Lower is better.

    It is the mean Pearson correlation over the user's text, and 0.8 or more is flagged. The
    unrelated answers are random tokens, or a classifier's other classes. A method that takes a norm
    or never looks at the target is alike by construction: `details["by_construction"]` says so,
    and it is not flagged.
    """

    answers: Count = 3
    seed: int = 0

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        return self.of(model, method, attribute_one(method, model, example))

    def of(self, model: Model, method: Method, attribution: Attribution) -> Score:
        """The same, for an attribution that `method` has already made."""
        example, flags = attribution.example, []
        steps: dict[int, float] = {}
        by_construction = bool(getattr(getattr(method, "base", method), "norm", False))
        if reads_tokens(example.readout):
            others = _explained(model, method, self._unrelated(model, example))
            by_construction |= all(other.scores.equal(attribution.scores) for other in others)
            steps = _correlations(attribution, others)
            if len(steps) < len(example.targets):
                flags.append(f"constant scores, or under {_FEWEST_UNITS} units of text")
        else:
            flags.append(f"the readout {readout_name(example.readout)} does not use the target")
        alike = sum(correlation >= TOO_ALIKE for correlation in steps.values())
        if alike and not by_construction:
            flags.append(f"unrelated answers get like scores at {alike} of {len(steps)} targets")
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=mean(steps.values()),
            higher_is_better=False,
            steps=steps,
            undefined=len(example.targets) - len(steps),
            details={"by_construction": by_construction},
            flags=tuple(flags),
        )

    def _unrelated(self, model: Model, example: Example) -> list[Example]:
        """Examples that read other ids. What is fed stays, so one call serves every target."""
        pool = _unrelated_ids(model, example)
        rng = stream("unrelated", self.seed, example.tokens.tolist())
        drawn = pool[torch.randperm(len(pool), generator=rng)].tolist()
        others = []
        for index in range(min(self.answers, len(drawn))):
            # A foil that stayed would make the two explanations alike for a good reason.
            rival = example.targets[0] if example.is_classification else drawn[-1 - index]
            other = dataclasses.replace(
                example,
                targets=(drawn[index],) * len(example.targets),
                foils=tuple(NO_FOIL if foil == NO_FOIL else rival for foil in example.foils),
                target_set=(),
                foil_set=(),
                whole_foil=(),
            )
            others.append(other)
        return others


def _explained(model: Model, method: Method, examples: list[Example]) -> list[Attribution]:
    """A method that may ignore the target gets one at a time, so that its scores round alike."""
    if isinstance(method, GradientMethod | GradELLM):
        return attribute(model, method, examples)
    return [attribute_one(method, model, example) for example in examples]


def _unrelated_ids(model: Model, example: Example) -> Tensor:
    processor = model.processor
    related = {*example.targets, *example.target_set}
    if processor.is_classifier:
        size = len(processor.cfg.classes)
    else:
        # A model's table is often padded with rows that no text has.
        size = min(processor.cfg.d_vocab, len(processor.tokenizer or range(processor.cfg.d_vocab)))
        related |= {*example.tokens.tolist(), *example.foils, *example.foil_set}
        related |= special_ids(processor)
    ids = torch.arange(size)
    return ids[~torch.isin(ids, torch.tensor(sorted(related)))]


def _correlations(attribution: Attribution, others: list[Attribution]) -> dict[int, float]:
    """For each target where one is defined, the mean over the other answers."""
    is_text = attribution.columns.any(attribution.example.user_text)
    steps = {}
    for target, row in enumerate(attribution.rows.owners.tolist()):
        own = attribution.scores[row, is_text]
        theirs = [other.scores[row, is_text] for other in others]
        if len(own) >= _FEWEST_UNITS and _varies(own) and theirs:
            # Scores that vanish for another answer are as unlike these as can be told.
            steps[target] = mean(_pearson(own, x) if _varies(x) else 0.0 for x in theirs)
    return steps


def _varies(scores: Float[Tensor, "unit"]) -> bool:
    return bool(scores.max() > scores.min())


def _pearson(one: Float[Tensor, "unit"], other: Float[Tensor, "unit"]) -> float:
    return float(torch.corrcoef(torch.stack([one, other]).double())[0, 1])


@dataclass(frozen=True)
class SeedStability(Settings):
    """Agreement among `runs` runs with different seeds. A deterministic method scores 1."""

    runs: Annotated[int, pydantic.Field(ge=2)] = 5

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        seeded = has_setting(method, "seed")
        variants = [with_settings(method, seed=s) if seeded else method for s in range(self.runs)]
        first, *others = runs = [variant(model, example) for variant in variants]
        same = all(first.scores.equal(other.scores) for other in others)
        flags = ["every run is identical, so the method is stable by construction"] if same else []
        return _agreement(self, method, itertools.combinations(runs, 2), flags)


@dataclass(frozen=True)
class BaselineStability(Settings):
    """Agreement among baselines: [PAD], [MASK] and zero, or in a decoder mean, EOS and zero."""

    baselines: Annotated[tuple[Removal, ...], pydantic.Field(min_length=2)] | None = None

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        if not has_setting(method, "baseline"):
            raise MechattrError(
                f"{describe(method)} has no `baseline` to vary. IntegratedGradients, DeepLIFT, "
                "Occlusion and the SHAP methods do."
            )
        usual = ("mean", "eos", "zero") if model.is_causal else ("pad", "mask", "zero")
        usual = ("mean", "pad", "zero") if model.has_encoder else usual
        variants = [with_settings(method, baseline=b) for b in self.baselines or usual]
        runs = [variant(model, example) for variant in variants]
        return _agreement(self, method, itertools.combinations(runs, 2), [])


def toggle_full_stop(text: str) -> str:
    body = text.rstrip()
    return (body[:-1].rstrip() or body if body.endswith(".") else body + ".") + text[len(body) :]


def neutral_prefix(text: str) -> str:
    return f"Note: {text.lstrip()}"


def swap_neutral_word(text: str) -> str:
    return re.sub(rf"\b({'|'.join(_SWAPS)})\b", lambda found: _SWAPS[found[0]], text, count=1)


REWORDINGS = (toggle_full_stop, neutral_prefix, swap_neutral_word)


@dataclass(frozen=True)
class InputStability(Settings):
    """Agreement on the unchanged words after small `edits` (text to text) that keep the meaning.

    An edit counts if it changes the ids, keeps the prediction, and moves no target's probability
    by more than `tolerance`; `details["kept"]` says how many did.
    """

    edits: tuple[Callable[[str], str], ...] = REWORDINGS
    tolerance: Share = 0.1

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        if example.readout_site and example.readout_site.positions not in (None, (-1,)):
            raise MechattrError(
                "Rewording would move the positions that the readout names. End the prompt at the "
                "token that is read, and name none."
            )
        predicted, p = _prediction(model, example)
        similar = []
        for other in (_reworded(model, example, edit) for edit in self.edits):
            now, q = _prediction(model, other)
            close = now.equal(predicted) and (p - q).abs().max() <= self.tolerance
            similar += [other] if close and not other.tokens.equal(example.tokens) else []
        original = method(model, example)
        pairs = [(original, method(model, other)) for other in similar]
        flags = [] if similar else ["no edit changed the ids and kept the prediction"]
        return _agreement(self, method, pairs, flags, kept=len(similar), edits=len(self.edits))


def _prediction(model: Model, example: Example) -> tuple[Tensor, Tensor]:
    logits = model.run(target_logits(example)).cpu()
    return logits.argmax(dim=-1), example.log_probs(logits).exp()


def _reworded(model: Model, example: Example, edit: Callable[[str], str]) -> Example:
    """The example with the last stretch of the user's text edited, and the same targets."""
    processor, text = model.processor, example.user_text.tolist()
    stop = len(text) - text[::-1].index(True)
    first = stop - [*text[:stop][::-1], False].index(False)
    old = example.text[example.offsets[first][0] : example.offsets[stop - 1][1]]
    prompt = prompts.with_text(processor, example, (first, stop), edit(old))
    prompt = targets.with_counterfactual(processor, example, prompt).counterfactual
    if not example.is_classification:
        prompt = prompts.with_target(processor, prompt, example.targets)
    processor.check_fits(processor.input_length(prompt), "The reworded example", prompt.n_prompt)
    same = """targets foils target_set foil_set whole_foil target_labels output readout
        counterfactual""".split()
    return dataclasses.replace(prompt, **{name: getattr(example, name) for name in same})


def _words(attribution: Attribution) -> tuple[list[str], Float[Tensor, "target word"]]:
    pooled = by_word(attribution)
    text = pooled.columns.any(attribution.example.user_text)
    return list(itertools.compress(pooled.labels, text.tolist())), pooled.scores[:, text]


def _agreement(
    metric: Any,
    method: Method,
    pairs: Iterable[tuple[Attribution, Attribution]],
    flags: list[str],
    **details: int,
) -> Score:
    correlations, overlaps, undefined = [], [], 0
    for pair in pairs:
        (these, left), (those, right) = map(_words, pair)
        blocks = difflib.SequenceMatcher(None, these, those, autojunk=False).get_matching_blocks()
        left = left[:, [i + k for i, _, size in blocks for k in range(size)]]
        right = right[:, [j + k for _, j, size in blocks for k in range(size)]]
        for a, b in zip(left, right, strict=True):
            if len(a) < 3 or a.max() == a.min() or b.max() == b.min():
                undefined += 1
                continue
            correlations.append(float(scipy.stats.spearmanr(a.numpy(), b.numpy()).statistic))
            top_a, top_b = (ranks(x, stream("ties")) < math.ceil(len(x) / 5) for x in (a, b))
            overlaps.append(int((top_a & top_b).sum()) / int((top_a | top_b).sum()))
    return Score(
        metric=describe(metric),
        method=describe(method),
        value=mean(correlations),
        undefined=undefined,
        details={"jaccard": mean(overlaps), "comparisons": len(correlations), **details},
        flags=(*flags, "constant scores or under three words") if undefined else tuple(flags),
    )


@dataclass(frozen=True)
class Cost(Settings):
    """The median seconds of `runs` runs after a warm-up. Lower is better.

    `details` has the "forward" and "backward" passes in sequences, and "peak_bytes": the most held
    at once in tensors that the method made, so not the weights.
    """

    runs: Count = 3

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        forward, backward = model.usage.forward, model.usage.backward
        with _LiveTensors() as memory:
            method(model, example)
        details = {
            "forward": model.usage.forward - forward,
            "backward": model.usage.backward - backward,
            "peak_bytes": memory.peak,
            "device": str(model.device),
            "tokens": len(example.tokens),
        }
        seconds = []
        for _ in range(self.runs):
            start = time.perf_counter()
            method(model, example)  # Its scores are on the CPU, so the device has finished.
            seconds.append(time.perf_counter() - start)
        return Score(
            metric=describe(self),
            method=describe(method),
            value=statistics.median(seconds),
            higher_is_better=False,
            details=details,
        )


class _LiveTensors(TorchDispatchMode):
    """Counts tensor memory on any device. torch keeps such a figure for CUDA only."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        old = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in old:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(tree: Any) -> dict[int, Any]:
    storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}
