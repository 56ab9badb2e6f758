"""An attribution with its scores, their controls and the verdict."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mechattr import viz
from mechattr.core.attribution import Attribution
from mechattr.core.readouts import reads_tokens
from mechattr.core.score import Score
from mechattr.explanations.verdict import Verdict, judge
from mechattr.metrics.controls import control
from mechattr.metrics.evaluate import Scorer, judges_a_method
from mechattr.metrics.specificity import Specificity
from mechattr.runtime.attributing import Method
from mechattr.support.display import in_notebook
from mechattr.support.errors import MechattrWarning, warn
from mechattr.support.files import PathLike
from mechattr.viz.page import View
from mechattr.viz.verdicts import verdicts

_COLUMNS = ["target", "token", "outcome", "likeness", "specific", "metric", "gain", "low", "high"]


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `ma.explain` returns. It prints as its verdict, and shows as a page in a notebook.

    `scores` has a `Score` for each metric and then for specificity, and `controls` one for the
    shuffles under each metric that scores an attribution.
    """

    attribution: Attribution
    scores: tuple[Score, ...] = ()
    controls: tuple[Score, ...] = ()
    verdict: Verdict = dataclasses.field(default_factory=lambda: Verdict(()))

    def __repr__(self) -> str:
        return f"{self.attribution!r}\n{self.verdict!r}"

    def frame(self) -> pd.DataFrame:
        """The verdict's figures, with a line for each target and metric."""
        lines = [
            (index, one.target, one.outcome, one.likeness, one.specific, metric, *gain)
            for index, one in enumerate(self.verdict)
            for metric, gain in one.gains.items() or [(None, (None, None, None))]
        ]
        return pd.DataFrame(lines, columns=_COLUMNS)

    def view(self) -> View:
        return page([self], [self.attribution], special=False)

    def write_html(self, path: PathLike) -> None:
        self.view().write_html(path)

    def write_image(self, path: PathLike, *, caption: bool = True) -> None:
        self.view().write_image(path, caption=caption)

    def _ipython_display_(self) -> None:
        if in_notebook():
            self.view().show()
        else:
            print(self)

    def _repr_html_(self) -> str:
        return self.view()._repr_html_()


def scored(
    scorer: Scorer, method: Method, attribution: Attribution, metrics: Sequence[Any], seed: int
) -> Explanation:
    """Any metrics at all bring the check of specificity with them."""
    if not metrics:
        return Explanation(attribution)
    model, example = scorer.model, attribution.example
    checks = [metric for metric in metrics if isinstance(metric, Specificity)]
    judges = [metric for metric in metrics if judges_a_method(metric) and metric not in checks]
    scorers = [metric for metric in metrics if not judges_a_method(metric)]
    scores = [scorer.score(metric, attribution) for metric in scorers]
    judged = [
        dataclasses.replace(metric(model, method, example), method=attribution.method)
        for metric in judges
    ]
    specificity = None
    with warnings.catch_warnings():
        # They would repeat those of the explanation itself, or be about answers nobody asked for.
        warnings.simplefilter("ignore", MechattrWarning)
        controls = [control(scorer, metric, attribution, seed) for metric in scorers]
        is_only_answer = model.adapter.is_classifier and len(model.adapter.cfg.classes) == 1
        if reads_tokens(example.readout) and not is_only_answer:
            check = checks[0] if checks else Specificity(seed=seed)
            judged.append(specificity := check.of(model, method, attribution))
    verdict = judge(attribution, scores, controls, specificity)
    if unspecific := [finding.target for finding in verdict if finding.specific is False]:
        warn(
            f"{attribution.method} gives unrelated answers much the same scores as {unspecific}, "
            "so it does not explain those targets. See the verdict."
        )
    return Explanation(attribution, (*scores, *judged), tuple(controls), verdict)


def score_table(explanations: Sequence[Explanation]) -> list[Sequence[Score]]:
    """A row for each method, followed by one for its shuffled control."""
    return [row for one in explanations for row in (one.scores, one.controls) if row]


def page(explanations: Sequence[Explanation], shown: Sequence[Attribution], special: bool) -> View:
    """`shown` holds each explanation's attribution, pooled as it is to be drawn."""
    table = score_table(explanations)
    view = viz.compare(shown, table, special=special)
    view += verdicts({one.attribution.method: one.verdict for one in explanations if one.verdict})
    if any(score.curve is not None for row in table for score in row):
        view += viz.curves(table)
    for attribution in shown:
        if len(attribution.rows) > 1:
            view += viz.heatmap(attribution, special=special)
    return view
