"""The work on rows: whatever their records lack."""

import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from mechattr.core import storage
from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.core.score import Score
from mechattr.core.sweeps import Pending, ready
from mechattr.methods.base import Method, attribute_as, stands_for_call
from mechattr.metrics.common import SharedPasses
from mechattr.metrics.controls import control
from mechattr.metrics.evaluate import Metric, as_score, judges_a_method, scoring, shares_passes
from mechattr.rows.task import Request, Task
from mechattr.runs.examples import examples_of
from mechattr.runs.guards import collecting_warnings, reason_for, recording, with_seed
from mechattr.runs.identity import Identity
from mechattr.runs.records import Explanation, Record, Result, readable
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.errors import warn
from mechattr.support.seeds import stream

Work = tuple[Record, Request | Example]
_MOST_ROWS = 256


class Step(NamedTuple):
    """One thing that a row lacks: its example, one method's attribution, or one score."""

    entry: Any
    """The record, or the part of it, that takes the result or the reason for failing."""
    given: Any
    """What it is computed from."""
    seed: int
    """For torch's own generator, from which a user's function may draw."""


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
        with collecting_warnings(record):
            self._answer([(record, request)])
        return record

    def trial(self, record: Record, request: Request | Example) -> Trial:
        usage = self.model.usage
        forward, backward = usage.forward, usage.backward
        (record,) = self.process([(record, request)])
        return Trial(record, usage.forward - forward, usage.backward - backward)

    def process_all(self, works: Iterable[Work]) -> Iterator[Record]:
        waiting = iter(works)
        while batch := list(itertools.islice(waiting, self.rows_at_once)):
            yield from self.process(batch)

    def process(self, works: Sequence[Work]) -> Iterator[Record]:
        """Fill in what the rows lack, trying again what failed before, and give them in order.

        What can share batches is done for all the rows first. The rest is done a row at a time, so
        that each can be stored as soon as it is whole.
        """
        before = self.model.usage.tokens
        batched = [name for name, method in self.methods.items() if _takes_many(method)]
        early = []
        if len(batched) == len(self.methods):  # A row's methods are scored together.
            early = [name for name, metric in self.metrics.items() if shares_passes(metric)]
        with collecting_warnings(*(record for record, _ in works)):
            self._answer(works)
            rows = self._with_examples(works)
            self._explain(rows, batched)
            self._score(rows, early)
        for record, _ in works:
            own = [row for row in rows if row[0] is record]
            with collecting_warnings(record):
                self._explain(own, [name for name in self.methods if name not in batched])
                self._score(own, [name for name in self.metrics if name not in early])
            yield record
        if self.reads_ahead:
            spent = max(1, self.model.usage.tokens - before)
            fitting = self.model.tokens_to_batch() * len(works) // spent
            self.rows_at_once = max(1, min(fitting, _MOST_ROWS))

    def _answer(self, works: Sequence[Work]) -> None:
        def compute(requests: Sequence[Request | Example]) -> list[dict[str, Any]]:
            return list(map(storage.example_content, examples_of(self.model, self.task, requests)))

        for record, _ in works:
            record.error = None
        steps = [Step(record, one, self.task.seed) for record, one in works if not record.example]
        for record, content in _computed(steps, compute):
            record.example = content

    def _with_examples(self, works: Sequence[Work]) -> list[tuple[Record, Example]]:
        """Read back from the records, so that a resumed run computes on the same."""
        rows = []
        for record, request in works:
            readout, is_default = self.task.readout, self.task.readout is None
            if isinstance(request, Example):
                readout, is_default = request.readout, request.readout_is_default
            with recording(record):
                if record.example:
                    stored = storage.example_from(record.example).reading(readout)
                    rows.append((record, replace(stored, readout_is_default=is_default)))
                    for name in self.methods:
                        record.methods.setdefault(name, Explanation())
        return rows

    def _explain(self, rows: Sequence[tuple[Record, Example]], names: Sequence[str]) -> None:
        for name in names:
            steps = [
                Step(record.methods[name], example, self._seed(self.methods[name], example))
                for record, example in rows
                if not record.methods[name].attribution
            ]
            for explanation, found in _computed(steps, functools.partial(self._attribute, name)):
                explanation.take(*found)

    def _attribute(self, name: str, examples: Sequence[Example]) -> list[tuple[Any, float]]:
        """Each attribution as it is stored, with its share of the time."""
        # A method that has a seed gets one example at a time.
        method, start = with_seed(self.methods[name], self._key(examples[0])), time.perf_counter()
        made = attribute_as(name, self.model, method, examples)
        seconds = (time.perf_counter() - start) / len(examples)
        return [(storage.content(vars(one) | {"method": name}), seconds) for one in made]

    def _score(self, rows: Sequence[tuple[Record, Example]], names: Sequence[str]) -> None:
        steps, owners = [], {}
        for (record, example), (name, method) in itertools.product(rows, self.methods.items()):
            explanation = record.methods[name]
            missing = [one for one in self._missing(explanation) if one.metric in names]
            if not (explanation.attribution and missing):
                continue
            with recording(explanation):
                attribution = _attribution(explanation, method, example)
                for result in missing:
                    explanation.put(result)
                    owners[id(result)] = explanation
                    seed = self._seed(self.metrics[result.metric], example)
                    steps.append(Step(result, (result, method, example, attribution), seed))
        ours = [step for step in steps if shares_passes(self.metrics[step.entry.metric])]
        others = ([step] for step in steps if not shares_passes(self.metrics[step.entry.metric]))
        for batch in (ours, *others):
            for result, filled in _computed(batch, self._results):
                owners[id(result)].put(filled)

    def _results(self, wanted: Sequence[Any]) -> list[Result]:
        shared = SharedPasses(self.model)
        return list(self.model.run_each(self._result(shared, *one) for one in wanted))

    def _result(
        self,
        shared: SharedPasses,
        result: Result,
        method: Method,
        example: Example,
        attribution: Attribution,
    ) -> Pending[Result]:
        metric = with_seed(self.metrics[result.metric], self._key(example))
        if judges_a_method(metric):
            waiting = ready(metric(self.model, method, example))
        elif result.shuffled:
            # Each row has other shuffles, so a mean over the rows is one over many already.
            waiting = control(shared, metric, attribution, self.task.seed, shuffles=1)
        else:
            waiting = scoring(shared, metric, attribution)
        return waiting.then(lambda found: _with_score(result, as_score(metric, "", found)))

    def _missing(self, explanation: Explanation) -> list[Result]:
        """An empty result for each that is still to compute."""
        wanted = []
        for name, metric in self.metrics.items():
            wanted.append((name, False))
            if name in self.controls and not judges_a_method(metric):
                wanted.append((name, True))
        done = {(one.metric, one.shuffled) for one in explanation.results if not one.error}
        return [Result(metric=key[0], shuffled=key[1]) for key in wanted if key not in done]

    def _key(self, example: Example) -> object:
        return self.task.seed, example.tokens.tolist()

    def _seed(self, thing: Method | Metric, example: Example) -> int:
        return stream(getattr(thing, "seed", 0), self._key(example)).initial_seed()


def _takes_many(method: Method) -> bool:
    return stands_for_call(method, "many") and not hasattr(method, "seed")


def _computed(
    steps: Sequence[Step], compute: Callable[[Sequence[Any]], Sequence[Any]]
) -> list[tuple[Any, Any]]:
    """Each step's entry and result, from one call of `compute` if that works.

    A batch that fails is halved, until the step to blame is alone and gets the reason.
    """
    if not steps:
        return []
    with torch.random.fork_rng(devices=[]):
        state = torch.default_generator.manual_seed(steps[0].seed).get_state()
        try:
            found = compute([step.given for step in steps])
            if len(steps) == 1 or state.equal(torch.get_rng_state()):
                return [(step.entry, one) for step, one in zip(steps, found, strict=True)]
            reason = None
        except Exception as error:
            reason = reason_for(error)
    if reason is None:  # A user's function drew random numbers, which must be each step's own.
        return [pair for step in steps for pair in _computed([step], compute)]
    if len(steps) == 1:
        steps[0].entry.error = reason
        return []
    half = len(steps) // 2
    done = _computed(steps[:half], compute) + _computed(steps[half:], compute)
    if len(done) == len(steps):
        warn(f"A batch of rows failed, and was done in parts, which is slower. {reason}")
    return done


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


def _with_score(result: Result, score: Score) -> Result:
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
