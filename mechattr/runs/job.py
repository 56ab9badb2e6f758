"""The work on one row: whatever its record lacks."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mechattr.core import annotations, prompts, storage
from mechattr.core.attribution import Attribution, attribute
from mechattr.core.checks import require_model
from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.readouts import Readout, StoredReadout, readout_name
from mechattr.core.score import Score
from mechattr.metrics.evaluate import Scorer, judges_a_method
from mechattr.runs.folder import Explanation, Record, Result
from mechattr.runs.identity import Identity
from mechattr.runs.task import Request, Task
from mechattr.support.errors import MechattrError, MechattrWarning, QuestionWarning
from mechattr.support.seeds import stream
from mechattr.support.settings import has_setting

Work = tuple[Record, Request | Example]


def digest(request: Request | Example) -> str:
    """A row that asks for nothing newer has the digest that it had in version 1."""
    if isinstance(request, Example):
        content = storage.without_additions(storage.example_content(request))
    else:
        content = {key: value for key, value in vars(request).items() if key != "repeat"}
    asked = {key: value for key, value in content.items() if key != "label" or value is not None}
    text = json.dumps(asked, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Job:
    build: Callable[[], Any]
    task: Task
    methods: Mapping[str, Any]
    metrics: Mapping[str, Any]
    controls: frozenset[str]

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

    def complete_all(self, works: Iterable[Work]) -> Iterator[Record]:
        return (self.complete(*work) for work in works)

    def complete(self, record: Record, request: Request | Example) -> Record:
        """Fill in the record, trying again what failed before."""
        record.error, scorer = None, Scorer(self.model)
        readout = request.readout if isinstance(request, Example) else self.task.readout
        with _collecting_warnings(record), _recording(record):
            record.example = record.example or storage.example_content(self._example(request))
            example = storage.example_from(record.example).reading(readout)
            for name, method in self.methods.items():
                explanation = record.methods.setdefault(name, Explanation())
                with _recording(explanation):
                    self._explain(explanation, name, method, example, scorer)
        return record

    def _missing(self, explanation: Explanation) -> list[tuple[str, bool]]:
        """The (metric, shuffled) pairs still to compute."""
        done = {(r.metric, r.shuffled) for r in explanation.results if not r.error}
        return [
            (name, shuffled)
            for name, metric in self.metrics.items()
            for shuffled in [False]
            + [True] * (name in self.controls and not judges_a_method(metric))
            if (name, shuffled) not in done
        ]

    def _explain(
        self, explanation: Explanation, name: str, method: Any, example: Example, scorer: Scorer
    ) -> None:
        key = self.task.seed, example.tokens.tolist()
        if not explanation.attribution:
            with _seeded(method, key) as seeded:
                start = time.perf_counter()
                made = attribute(seeded, self.model, example, name)
                explanation.seconds = time.perf_counter() - start
            explanation.attribution = storage.content(vars(made) | {"method": name})
            explanation.error = None
        attribution = storage.from_content(explanation.attribution, Attribution)
        # The live example, so that methods are seen to share its clean and zero passes.
        attribution.example = example.reading(_live(attribution.example.readout, method, example))
        missing = self._missing(explanation)
        results = [r for r in explanation.results if (r.metric, r.shuffled) not in missing]
        for metric_name, shuffled in missing:
            results.append(result := Result(metric=metric_name, shuffled=shuffled))
            with _recording(result), _seeded(self.metrics[metric_name], key) as metric:
                if judges_a_method(metric):
                    score = metric(self.model, method, example)
                else:
                    scored = attribution.shuffled(self.task.seed) if shuffled else attribution
                    score = scorer(metric, scored)
                results[-1] = Result(metric=metric_name, shuffled=shuffled, **_stored(score))
        explanation.results = sorted(results, key=lambda result: (result.metric, result.shuffled))

    def _example(self, request: Request | Example) -> Example:
        if isinstance(request, Example):
            return request
        task, backend, text = self.task, self.model.engine.backend, request.prompt
        chat = task.chat and isinstance(text, str)
        messages = [{"role": "user", "content": text}]
        messages += [{"role": "assistant", "content": task.reply}] * bool(task.reply)
        prompt = prompts.encode(backend, messages if chat else text)
        shift = 0
        if chat:  # A template may trim the message.
            typed_at = prompt.offsets[int(prompt.user_text.nonzero()[0])][0]
            shift = prompt.text.find(text.strip(), typed_at) - (len(text) - len(text.lstrip()))

        def moved(piece: Any) -> Any:
            return (
                piece
                if isinstance(piece, str)
                else (max(0, piece[0] + shift), min(piece[1] + shift, len(prompt.text)))
            )

        if request.explained:
            explained = annotations.with_gold(prompt, [*map(moved, request.explained)]).gold
            template = ~torch.isin(torch.arange(prompt.n_prompt), torch.tensor(explained))
            prompt = dataclasses.replace(prompt, special=prompt.special | template)
        prompt = annotations.with_gold(prompt, [*map(moved if chat else lambda p: p, request.gold)])
        prompt = dataclasses.replace(prompt, id=request.id, readout=task.readout)
        if request.target is not None or backend.is_classifier:
            return self.model.example(prompt, request.target, foil=request.foil)
        repeat = [request.repeat] if request.repeat else []
        seed = stream(task.seed, prompt.tokens.tolist(), *repeat).initial_seed()
        return self.model.generate(
            prompt, task.max_tokens, temperature=task.temperature, seed=seed, foil=request.foil
        )


def _live(stored: Readout, method: Any, example: Example) -> Readout:
    """A function is stored by name. In a run it is still at hand, in the method or the example."""
    if isinstance(stored, StoredReadout):
        own = getattr(getattr(method, "base", method), "readout", None)
        for readout in (own, example.readout):
            if callable(readout) and readout_name(readout) == stored.name:
                return readout
    return stored


@contextlib.contextmanager
def _seeded(thing: Any, key: Any) -> Iterator[Any]:
    """Its own seed, and torch's for a user's function, come from the example and nothing else."""
    seed = stream(getattr(thing, "seed", 0), key).initial_seed()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield _reseeded(thing, key)


def _reseeded(thing: Any, key: Any) -> Any:
    if has_setting(thing, "base"):  # A method that wraps another.
        thing = dataclasses.replace(thing, base=_reseeded(thing.base, key))
    if has_setting(thing, "seed"):
        return dataclasses.replace(thing, seed=stream(thing.seed, key).initial_seed())
    return thing


@contextlib.contextmanager
def _collecting_warnings(record: Record) -> Iterator[None]:
    """Doubts about a result are stored as its flags, so only the other warnings are kept."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", MechattrWarning)
        warnings.simplefilter("always", QuestionWarning)
        yield
    record.warnings = [(warning.category, str(warning.message)) for warning in caught]


@contextlib.contextmanager
def _recording(entry: Record | Explanation | Result) -> Iterator[None]:
    """A failure becomes the entry's reason."""
    try:
        yield
    except Exception as error:
        entry.error = (
            str(error) if isinstance(error, MechattrError) else f"{type(error).__name__}: {error}"
        )


def _stored(score: Any) -> dict[str, Any]:
    """A user's metric may return a plain number."""
    if not isinstance(score, Score):
        score = Score(metric="", method="", value=float(score), higher_is_better=None)
    return {
        "value": score.value if math.isfinite(score.value) else None,
        "grid": None if score.grid is None else score.grid.tolist(),
        "curve": None if score.curve is None else score.curve.tolist(),
        **{
            name: getattr(score, name)
            for name in ("higher_is_better", "steps", "undefined", "details", "flags")
        },
    }
