"""The work on rows: whatever their records lack."""

import dataclasses
import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mechattr.core import storage
from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.core.score import Score
from mechattr.metrics.evaluate import Metric, Scorer, judges_a_method, shares_batches
from mechattr.runs.examples import examples_of
from mechattr.runs.guards import attempted, collecting_warnings, recording, seeded
from mechattr.runs.identity import Identity
from mechattr.runs.records import Explanation, Record, Result, readable
from mechattr.runs.task import Request, Task
from mechattr.runtime.attributing import Method, attribute_as, stands_for_call
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.runtime.sweeps import Pending, results, together, tokens_in_window

Work = tuple[Record, Request | Example]
Row = tuple[Record, Example]
_MOST_ROWS = 256


class Trial(NamedTuple):
    """A row that was done alone, and the passes that it took."""

    record: Record
    forward: int
    backward: int


@dataclass
class Job:
    build: Callable[[], Any]
    task: Task
    methods: Mapping[str, Method]
    metrics: Mapping[str, Metric]
    controls: frozenset[str]
    reads_ahead: bool = False
    """Whether rows may be taken before the earlier ones are stored. A live stream might stall."""
    rows_at_once: int = 1

    @functools.cached_property
    def model(self) -> Model:
        require_model(model := self.build())
        return model

    def identities(self) -> list[Identity]:
        return [Identity.of(self.model)]

    def lacks(self, record: Record) -> bool:
        found = [record.methods.get(name) for name in self.methods]
        done = all(one and one.attribution and not self._missing(one) for one in found)
        return bool(record.error) or not done

    def ask(self, record: Record, request: Request | Example) -> Record:
        """Fill in the example alone."""
        record.error = None
        with collecting_warnings(record), recording(record):
            if not record.example:
                (made,) = examples_of(self.model, self.task, [request])
                record.example = storage.example_content(made)
        return record

    def trial(self, record: Record, request: Request | Example) -> Trial:
        usage = self.model.adapter.usage
        forward, backward = usage.forward, usage.backward
        (record,) = self.complete_batch([(record, request)])
        return Trial(record, usage.forward - forward, usage.backward - backward)

    def complete_all(self, works: Iterable[Work]) -> Iterator[Record]:
        waiting = iter(works)
        while batch := list(itertools.islice(waiting, self.rows_at_once)):
            yield from self.complete_batch(batch)

    def complete_batch(self, works: Sequence[Work]) -> Iterator[Record]:
        """In order. It also sizes the next batch, by the work that this one took."""
        usage = self.model.adapter.usage
        before = usage.tokens
        with collecting_warnings(*(record for record, _ in works)):
            self._share_batches(works)
        for work in works:
            yield self._complete(*work)
        if self.reads_ahead:
            fitting = tokens_in_window(self.model) * len(works) // max(1, usage.tokens - before)
            self.rows_at_once = max(1, min(fitting, _MOST_ROWS))

    def _complete(self, record: Record, request: Request | Example) -> Record:
        """Fill in the record, trying again what failed before."""
        if self.ask(record, request).error:
            return record
        scorer = Scorer(self.model)
        with collecting_warnings(record), recording(record):
            example = self._example(record, request)
            for name in self.methods:
                with recording(record.methods.setdefault(name, Explanation())):
                    self._explain(record.methods[name], name, example, scorer)
        return record

    def _explain(
        self, explanation: Explanation, name: str, example: Example, scorer: Scorer
    ) -> None:
        method, key = self.methods[name], self._key(example)
        if not explanation.attribution:
            with seeded(method, key) as own:
                explanation.take(*self._timed(name, own, [example])[0])
        if not (missing := self._missing(explanation)):
            return
        attribution = _attribution(explanation, method, example)
        for result in missing:
            explanation.put(result)
            with recording(result), seeded(self.metrics[result.metric], key) as metric:
                if judges_a_method(metric):
                    score = metric(self.model, method, example)
                else:
                    score = scorer(metric, self._scored(attribution, result))
                explanation.put(_with_score(result, score))

    def _share_batches(self, works: Sequence[Work]) -> None:
        """Fill in whatever these rows can compute together. `complete` does the rest."""

        def answer(some: Sequence[Work]) -> list[Example]:
            return examples_of(self.model, self.task, [request for _, request in some])

        for (record, _), made in attempted([work for work in works if not work[0].example], answer):
            record.example = storage.example_content(made)
        ready = [work for work in works if work[0].example]
        rows = [(work[0], example) for work, example in attempted(ready, self._examples)]
        for name, method in self.methods.items():
            if stands_for_call(method, "many") and not hasattr(method, "seed"):
                self._explain_together(name, rows)
        for _, scores in attempted(rows, self._score_together):
            for explanation, result in scores:
                explanation.put(result)

    def _explain_together(self, name: str, rows: Sequence[Row]) -> None:
        def explain(some: Sequence[Row]) -> list[tuple[dict[str, Any], float]]:
            return self._timed(name, self.methods[name], [example for _, example in some])

        lacking = [row for row in rows if not row[0].methods.get(name, Explanation()).attribution]
        for (record, _), found in attempted(lacking, explain):
            record.methods.setdefault(name, Explanation()).take(*found)

    def _score_together(self, rows: Sequence[Row]) -> list[list[tuple[Explanation, Result]]]:
        return list(results(self.model, (together(self._planned(*row)) for row in rows)))

    def _planned(
        self, record: Record, example: Example
    ) -> Iterator[Pending[tuple[Explanation, Result]]]:
        scorer = Scorer(self.model)

        def plan(explanation: Explanation, attribution: Attribution, result: Result) -> Pending:
            with seeded(self.metrics[result.metric], self._key(example)) as metric:
                waiting = scorer.plan(metric, self._scored(attribution, result))
            return waiting.then(lambda score: (explanation, _with_score(result, score)))

        for name, method in self.methods.items():
            if (explanation := record.methods.get(name)) and explanation.attribution:
                attribution = _attribution(explanation, method, example)
                for result in self._missing(explanation):
                    if shares_batches(self.metrics[result.metric]):
                        yield plan(explanation, attribution, result)

    def _missing(self, explanation: Explanation) -> list[Result]:
        """An empty result for each that is still to compute."""
        wanted = []
        for name, metric in self.metrics.items():
            wanted.append((name, False))
            if name in self.controls and not judges_a_method(metric):
                wanted.append((name, True))
        done = {(one.metric, one.shuffled) for one in explanation.results if not one.error}
        return [Result(metric=key[0], shuffled=key[1]) for key in wanted if key not in done]

    def _examples(self, works: Sequence[Work]) -> list[Example]:
        return [self._example(*work) for work in works]

    def _example(self, record: Record, request: Request | Example) -> Example:
        """Read back from the record, so that a resumed run computes on the same."""
        readout, is_default = self.task.readout, self.task.readout is None
        if isinstance(request, Example):
            readout, is_default = request.readout, request.readout_is_default
        stored = storage.example_from(record.example).reading(readout)
        return dataclasses.replace(stored, readout_is_default=is_default)

    def _key(self, example: Example) -> object:
        return self.task.seed, example.tokens.tolist()

    def _scored(self, attribution: Attribution, result: Result) -> Attribution:
        return attribution.shuffled(self.task.seed) if result.shuffled else attribution

    def _timed(
        self, name: str, method: Method, examples: Sequence[Example]
    ) -> list[tuple[dict[str, Any], float]]:
        """Each attribution as it is stored, with its share of the time."""
        start = time.perf_counter()
        made = attribute_as(name, self.model, method, examples)
        seconds = (time.perf_counter() - start) / len(examples)
        return [(storage.content(vars(one) | {"method": name}), seconds) for one in made]


def _attribution(explanation: Explanation, method: Method, example: Example) -> Attribution:
    attribution = storage.from_content(explanation.attribution, Attribution)
    # The live example, so that methods are seen to share its clean and zero passes.
    attribution.example = example.reading(_live(attribution.example.readout, method, example))
    return attribution


def _live(stored: Readout, method: Method, example: Example) -> Readout:
    """A function or a dictionary is stored by name. In a run the method or the example has it."""
    if not isinstance(stored, str):
        own = getattr(getattr(method, "base", method), "readout", None)
        for readout in (own, example.readout):
            if readout and storage.readout_content(readout) == storage.readout_content(stored):
                return readout
    return stored


def _with_score(result: Result, score: Score | float) -> Result:
    """A user's metric may return a plain number."""
    if not isinstance(score, Score):
        score = Score(metric="", method="", value=float(score), higher_is_better=None)
    same = ("higher_is_better", "steps", "undefined", "details", "flags")
    found = Result(
        metric=result.metric,
        shuffled=result.shuffled,
        value=score.value if math.isfinite(score.value) else None,
        grid=None if score.grid is None else score.grid.tolist(),
        curve=None if score.curve is None else score.curve.tolist(),
        **{name: getattr(score, name) for name in same},
    )
    return readable(json.loads(found.model_dump_json()))
