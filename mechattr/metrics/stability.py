"""Whether a method says the same thing twice: `(model, method, example) -> Score`.

Scores are summed into the words of the user's text and compared target by target. The value is the
mean Spearman correlation; `details["jaccard"]` is the mean overlap of the top fifth of the words.
"""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
import scipy.stats
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.score import Score
from mechattr.core.sweeps import target_logits
from mechattr.games.baselines import Removal
from mechattr.methods.base import Method
from mechattr.metrics.common import by_word, mean, ranks, require_method
from mechattr.metrics.rewordings import REWORDINGS
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.seeds import stream
from mechattr.support.settings import Settings, Share, describe, has_setting, with_settings
from mechattr.text import annotations, prompts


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
        variants = [with_settings(method, baseline=b) for b in self.baselines or usual]
        runs = [variant(model, example) for variant in variants]
        return _agreement(self, method, itertools.combinations(runs, 2), [])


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
    prompt = annotations.with_counterfactual(processor, example, prompt).counterfactual
    if not example.is_classification:
        prompt = prompts.with_target(processor, prompt, example.targets)
    processor.check_fits(processor.input_length(prompt), "The reworded example")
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
