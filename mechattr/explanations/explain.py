"""`ma.explain`, which `mechattr explain` calls too: an attribution, its scores and the verdict."""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mechattr import viz
from mechattr.core.example import Example
from mechattr.core.readouts import AnyOf, Readout, reads_tokens
from mechattr.core.results import Attribution, Score, in_notebook
from mechattr.core.site import Site
from mechattr.explanations.verdict import Evidence, Verdict, judge, settings_in_words
from mechattr.methods.base import Method, attribute_one
from mechattr.methods.recommended import recommended
from mechattr.metrics.base import (
    SHUFFLES,
    SharedPasses,
    as_score,
    control,
    judges_a_method,
    scoring,
)
from mechattr.metrics.necessity import Necessity, in_words
from mechattr.metrics.of_methods import Specificity
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, MechattrWarning, warn
from mechattr.support.files import PathLike
from mechattr.text import prompts
from mechattr.text.prompts import Prompt
from mechattr.text.targets import Answer
from mechattr.viz.caption import listed, metric_names, quoted, short_names
from mechattr.viz.page import View
from mechattr.viz.text import coloured, verdicts

_COLUMNS = """target token outcome words before after answer likeness specific
    metric gain low high""".split()
_TESTED = {
    "better": "and blanking its top words confirms that they matter",
    "worse": "but blanking its top words refutes it",
    "undecided": "but blanking words cannot tell whether that is true",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `ma.explain` returns. It prints as its verdict, and shows as a page in a notebook.

    `scores` has a `Score` for each metric that was added, and then for necessity and specificity.
    `controls` has one for the shuffles under each added metric that scores an attribution.
    """

    attribution: Attribution
    scores: tuple[Score, ...] = ()
    controls: tuple[Score, ...] = ()
    verdict: Verdict = dataclasses.field(default_factory=lambda: Verdict(()))

    def __repr__(self) -> str:
        return repr(
            Verdict(self.verdict.findings, (foot([self]),)) if self.verdict else self.verdict
        )

    def frame(self) -> pd.DataFrame:
        """The verdict's figures, with a line for each word of the answer and added metric."""
        lines = [
            (
                index,
                one.target,
                one.outcome,
                *_facts(one.evidence),
                one.likeness,
                one.specific,
                metric,
                *gain,
            )
            for index, one in enumerate(self.verdict)
            for metric, gain in one.gains.items() or [(None, (None, None, None))]
        ]
        return pd.DataFrame(lines, columns=_COLUMNS)

    def view(self) -> View:
        return page([self], [in_words(self.attribution)], special=False)

    def write_html(self, path: PathLike) -> None:
        self.view().write_html(path)

    def write_image(self, path: PathLike, *, caption: bool = False) -> None:
        self.view().write_image(path, caption=caption)

    def _ipython_display_(self) -> None:
        if in_notebook():
            self.view().show()
        else:
            print(self)

    def _repr_html_(self) -> str:
        return self.view()._repr_html_()


def explain(
    model: Model,
    prompt: Prompt,
    target: Answer | None = None,
    *,
    foil: Answer | None = None,
    max_tokens: int | None = None,
    readout: Readout | None = None,
    method: Method | None = None,
    metrics: Sequence[Any] | None = None,
    seed: int = 0,
    pair: str | None = None,
) -> Explanation:
    """Explain the model's answer, or `target`, and say how far to trust the explanation.

    `prompt` is text, ids, chat messages or an example, which keeps its target and readout. The
    default method is `GradLRP()`, or for a classifier `AttnLRP()`. The verdict
    blanks the explanation's top words, and compares that with blanking others. `metrics` adds
    scores to it, and `metrics=[]` skips it. `seed` is for the shuffles and the unrelated answers.
    The model's own answer has `max_tokens`: by default 4, or as many as the foil. `pair` is a
    classifier's second sentence.

    With a site as the `readout`, such as a neuron or a feature, it explains that activation at the
    prompt's last token, or where the site says. The default method is then `Occlusion()`.
    """
    require_model(model)
    if metrics is not None:
        _check_metrics(metrics)
    if pair is not None:
        prompt = model.example(prompt, target, foil=foil, pair=pair)
        target = foil = None
    example = _example(model, prompt, target, foil, max_tokens, readout)
    if method is None:
        method = recommended(model.is_classifier, example.readout)
    attribution = attribute_one(method, model, example)
    return scored(model, [(method, attribution)], metrics, seed)[0]


def _example(
    model: Model,
    prompt: Any,
    target: Answer | None,
    foil: Answer | None,
    max_tokens: int | None,
    readout: Readout | None,
) -> Example:
    if isinstance(prompt, list | tuple) and any(isinstance(x, str | Example) for x in prompt):
        raise MechattrError("ma.explain takes one prompt. For many, loop over them or use ma.run.")
    is_example = isinstance(prompt, Example)
    if is_example and prompt.targets and target is None:
        if foil is not None:
            raise MechattrError("This example has its target. Give the foil to model.example too.")
        return prompt.reading(readout)
    if isinstance(readout or getattr(prompt, "readout", None), Site):
        max_tokens = 1  # The question is about the prompt.
    if target is None and not model.is_classifier:
        if max_tokens is None:
            max_tokens = answer_length(model, foil)
        return model.generate(prompt, max_tokens, foil=foil, readout=readout)
    return model.example(prompt, target, foil=foil, readout=readout)


def answer_length(model: Model, foil: Answer | None) -> int:
    """A few tokens, or as many as the foil has, so that like is compared with like."""
    if foil is None:
        return defaults.SHORT_ANSWER
    if isinstance(foil, AnyOf):
        return 1
    return len(prompts.continuation(model.processor, prompts.bare([0]), foil, "foil"))


def _check_metrics(metrics: object) -> None:
    if not isinstance(metrics, list | tuple) or not all(
        callable(metric) and not isinstance(metric, type) for metric in metrics
    ):
        raise MechattrError("`metrics` is a list, as in metrics=[ma.Deletion()].")


def _facts(evidence: Evidence) -> tuple[str, float, float, str | None]:
    return " ".join(evidence.words), evidence.before, evidence.after, evidence.answer


def scored(
    model: Model,
    explained: Sequence[tuple[Method, Attribution]],
    metrics: Sequence[Any] | None,
    seed: int,
) -> list[Explanation]:
    """The verdict on each method's attribution. Those of one example share their passes."""
    shared = SharedPasses(model)
    return [_scored(shared, method, one, metrics, seed) for method, one in explained]


def _scored(
    shared: SharedPasses,
    method: Method,
    attribution: Attribution,
    metrics: Sequence[Any] | None,
    seed: int,
) -> Explanation:
    """`metrics` are added to the verdict's own two. An empty list skips them all."""
    if metrics is not None and not metrics:
        return Explanation(attribution)
    model, example, metrics = shared.model, attribution.example, metrics or ()
    checks = [metric for metric in metrics if isinstance(metric, Specificity)]
    judges = [metric for metric in metrics if judges_a_method(metric) and metric not in checks]
    scorers = [metric for metric in metrics if not judges_a_method(metric)]
    found = [model.run(scoring(shared, metric, attribution)) for metric in scorers]
    scores = [as_score(m, attribution.method, one) for m, one in zip(scorers, found, strict=True)]
    test = Necessity()
    tested = test.prepare(shared, attribution)
    judged = [] if test in scorers else [model.run(test.plan(model, attribution, tested))]
    judged += [
        dataclasses.replace(metric(model, method, example), method=attribution.method)
        for metric in judges
    ]
    specificity = None
    with warnings.catch_warnings():
        # They would repeat those of the explanation itself, or be about answers nobody asked for.
        warnings.simplefilter("ignore", MechattrWarning)
        controls = [model.run(control(shared, m, attribution, seed, SHUFFLES)) for m in scorers]
        is_only_answer = model.is_classifier and len(model.hooked.cfg.classes) == 1
        if reads_tokens(example.readout) and not is_only_answer:
            check = checks[0] if checks else Specificity(seed=seed)
            judged.append(specificity := check.of(model, method, attribution))
    verdict = judge(*tested, attribution, scores, controls, specificity)
    if unspecific := [quoted(finding.target) for finding in verdict if finding.specific is False]:
        warn(
            f"{short_names([attribution.method])[0]} gives unrelated answers much the same scores "
            f"as {listed(unspecific)}, so it does not explain those targets. See the verdict."
        )
    return Explanation(attribution, (*scores, *judged), tuple(controls), verdict)


def method_names(explanations: Sequence[Explanation]) -> list[str]:
    return short_names([one.attribution.method for one in explanations])


def renamed(attributions: Sequence[Attribution]) -> list[Attribution]:
    """Without their settings, which are told at the foot."""
    names = short_names([one.method for one in attributions])
    copies = list(map(copy.copy, attributions))
    for one, name in zip(copies, names, strict=True):
        one.method = name
    return copies


def score_table(explanations: Sequence[Explanation]) -> list[Sequence[Score]]:
    """A row for each method, followed by one for its shuffled control.

    It is empty if no metric was added, since the verdict tells its own two in words.
    """
    table: list[Sequence[Score]] = []
    for name, one in zip(method_names(explanations), explanations, strict=True):
        metrics = metric_names(one.scores)
        if one.controls or set(metrics) - {"Necessity", "Specificity"}:
            for method, row in ((name, one.scores), (f"{name}, shuffled", one.controls)):
                with warnings.catch_warnings(action="ignore", category=MechattrWarning):
                    named = zip(row, metrics, strict=False)
                    table.append(
                        [dataclasses.replace(s, method=method, metric=m) for s, m in named]
                    )
    return [row for row in table if row]


def foot(explanations: Sequence[Explanation]) -> str:
    """How the test was made, and every setting that is not its class's default."""
    notes = dict.fromkeys(note for one in explanations for note in one.verdict.notes)
    methods = [one.attribution.method for one in explanations]
    metrics = [score.metric for one in explanations for score in one.scores]
    return " ".join([*notes, settings_in_words([*methods, *metrics])]).strip()


def page(explanations: Sequence[Explanation], shown: Sequence[Attribution], special: bool) -> View:
    """`shown` holds each explanation's attribution, pooled as it is to be drawn."""
    table = score_table(explanations)
    if any(one.verdict for one in explanations):
        shown = renamed(shown)
    (first, *others), tested = explanations, []
    if not others and len(first.verdict) == len(shown[0].rows):
        tested = [_TESTED[finding.outcome] for finding in first.verdict]
    view = coloured(shown, table, 0, special, tested)
    named = zip(method_names(explanations), explanations, strict=True)
    view += verdicts({name: one.verdict for name, one in named if one.verdict}, foot(explanations))
    if any(score.curve is not None for row in table for score in row):
        view += viz.curves(table)
    return view
