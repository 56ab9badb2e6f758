"""The work on rows: each one's example, then its attributions, then their scores.

A row's seeds, warnings and failures are its own, whatever batch it is in.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch

from mechattr.core import storage
from mechattr.core.example import Example, Span
from mechattr.core.readouts import Readout
from mechattr.core.results import UNDEFINED, Attribution
from mechattr.core.sweeps import ready
from mechattr.data.task import Request, Task, require_space
from mechattr.methods.base import Method, attribute_as, stands_for_call
from mechattr.metrics.base import (
    Metric,
    SharedPasses,
    as_score,
    control,
    judges_a_method,
    scoring,
    shares_passes,
)
from mechattr.runs.folder import MethodRecord, Record, Result, readable
from mechattr.runs.identity import Identity
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model, Sampling
from mechattr.support.errors import MechattrError, MechattrWarning, printable, warn
from mechattr.support.numbers import stream
from mechattr.support.settings import has_setting
from mechattr.text import prompts, targets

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


class CountedRow(NamedTuple):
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

    def trial(self, record: Record, request: Request | Example) -> CountedRow:
        usage = self.model.usage
        forward, backward = usage.forward, usage.backward
        (record,) = self.process([(record, request)])
        return CountedRow(record, usage.forward - forward, usage.backward - backward)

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
                        record.methods.setdefault(name, MethodRecord())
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
        shared, waiting = SharedPasses(self.model), []
        for result, method, example, attribution in wanted:
            metric = with_seed(self.metrics[result.metric], self._key(example))
            if judges_a_method(metric):
                score = ready(metric(self.model, method, example))
            elif result.shuffled:
                # Each row has other shuffles, so a mean over the rows is one over many already.
                score = control(shared, metric, attribution, self.task.seed, shuffles=1)
            else:
                score = scoring(shared, metric, attribution)
            waiting.append(score.then(functools.partial(_with_score, result, metric)))
        return list(self.model.run_each(waiting))

    def _missing(self, explanation: MethodRecord) -> list[Result]:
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


def _attribution(explanation: MethodRecord, method: Method, example: Example) -> Attribution:
    attribution = storage.from_content(explanation.attribution, Attribution)
    # The live example, so that methods are seen to share its clean and zero passes.
    attribution.example = example.reading(_live(attribution.example.readout, method, example))
    return attribution


def _live(stored: Readout, method: Method, example: Example) -> Readout:
    """The function or site that a stored readout names, from the method or the example."""
    if not isinstance(stored, str):
        own = getattr(getattr(method, "base", method), "readout", None)
        for readout in (own, example.readout):
            if readout and storage.readout_content(readout) == storage.readout_content(stored):
                return readout
    return stored


def _with_score(result: Result, metric: Metric, given: Any) -> Result:
    score = as_score(metric, "", given)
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


def examples_of(model: Model, task: Task, requests: Sequence[Request | Example]) -> list[Example]:
    """The model answers the rows that have no target in batches."""
    made, unanswered = {}, {}
    for row, request in enumerate(requests):
        if isinstance(request, Example):
            made[row] = request
        elif request.target is None:
            unanswered[row] = request
        else:
            prompt = _prompt(model, task, request)
            made[row] = model.example(
                prompt, request.target, foil=request.foil, readout=task.readout
            )
    made.update(zip(unanswered, _answered(model, task, [*unanswered.values()]), strict=True))
    return [made[row] for row in range(len(requests))]


def _answered(model: Model, task: Task, requests: list[Request]) -> list[Example]:
    asked = [_prompt(model, task, request) for request in requests]
    foils = [request.foil for request in requests]
    seeds = []
    for request, prompt in zip(requests, asked, strict=True):
        repeat = [request.repeat] if request.repeat else []
        seeds.append((stream(task.seed, prompt.tokens.tolist(), *repeat).initial_seed(),))
    sampling = Sampling(task.temperature, task.top_k, task.top_p)
    return model.answer(asked, foils, task.readout, task.max_tokens, sampling, seeds)


def _prompt(model: Model, task: Task, request: Request) -> Example:
    text, shift = request.prompt, 0
    is_chat = task.chat and isinstance(text, str)
    if is_chat:
        messages = [{"role": "user", "content": text}]
        if task.reply:
            messages.append({"role": "assistant", "content": task.reply})
        prompt = prompts.encode(model.processor, messages)
        # A template may trim the message.
        typed_at = prompt.offsets[int(prompt.user_text.nonzero()[0])][0]
        shift = prompt.text.find(text.strip(), typed_at) - (len(text) - len(text.lstrip()))
    else:
        whole = text if request.pair is None else prompts.Pair(text, request.pair)
        prompt = prompts.encode(model.processor, whole)
    length = len(prompt.text)

    def moved(piece: str | Span) -> str | Span:
        if isinstance(piece, str):
            return piece
        return max(0, piece[0] + shift), min(piece[1] + shift, length)

    if request.explained:
        explained = targets.with_gold(prompt, [*map(moved, request.explained)]).gold
        explained += tuple(range(*prompt.spans.get("second", (0, 0))))
        template = ~torch.isin(torch.arange(prompt.n_prompt), torch.tensor(explained))
        prompt = dataclasses.replace(prompt, special=prompt.special | template)
    gold = [*map(moved, request.gold)] if is_chat else request.gold
    prompt = targets.with_gold(prompt, gold)
    if model.processor.continues_the_prompt:
        require_space(task.target, prompt.text, request.target, "target")
        require_space(task.foil, prompt.text, request.foil, "foil")
    return dataclasses.replace(prompt, id=request.id).reading(task.readout)


def with_seed(thing: Any, key: object) -> Any:
    """A method or metric whose seed comes from its own and the example, and from nothing else."""
    if has_setting(thing, "base"):  # A method that wraps another.
        thing = dataclasses.replace(thing, base=with_seed(thing.base, key))
    if has_setting(thing, "seed"):
        return dataclasses.replace(thing, seed=stream(thing.seed, key).initial_seed())
    return thing


@contextlib.contextmanager
def collecting_warnings(*records: Record) -> Iterator[None]:
    """Keep warnings in the first record, except those that a result stores as its flags."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MechattrWarning)
        yield
    stored = {flag for record in records for flag in _flags(record)} if caught else set()
    for warning in caught:
        message = str(warning.message)
        if warning.category is not MechattrWarning or not any(flag in message for flag in stored):
            records[0].warnings.append((warning.category, message))


def _flags(record: Record) -> Iterator[str]:
    for explanation in record.methods.values():
        yield from cast(list[str], (explanation.attribution or {}).get("flags", []))
        for result in explanation.results:
            yield from result.flags
            if result.value is None:
                yield UNDEFINED


@contextlib.contextmanager
def recording(entry: Record | MethodRecord | Result) -> Iterator[None]:
    """A failure becomes the entry's reason."""
    try:
        yield
    except Exception as error:
        entry.error = reason_for(error)


def reason_for(error: Exception) -> str:
    is_ours = isinstance(error, MechattrError)
    return printable(str(error) if is_ours else f"{type(error).__name__}: {error}")
