"""What the model does on a changed prompt, in a form that the user can run again."""

import dataclasses
import functools
import warnings
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.readouts import rivals_of
from mechattr.core.sweeps import readouts, target_logits
from mechattr.core.units import characters
from mechattr.games.baselines import blank_token
from mechattr.metrics.blanking import Blanking, Words, reads_answer
from mechattr.support.errors import MechattrError, MechattrWarning
from mechattr.text import prompts


@dataclass(frozen=True)
class Evidence:
    """What happened when some `words` were blanked.

    `prompt` is the changed text up to the target, or its ids where no text would give the same
    result. `before` and `after` are the target's probability, and `answer` is the top token or
    class afterwards. With a site, a function or KL as the readout, or a regression, they are that
    number, and there is no answer.
    """

    words: tuple[str, ...]
    prompt: str | list[int]
    before: float
    after: float
    answer: str | None = None
    foil_before: float | None = None
    foil_after: float | None = None


class Witness:
    """Gives the evidence for any set of words, and the answers that a row competed with."""

    def __init__(self, blanking: Blanking) -> None:
        self.blanking, self.model, self.example = blanking, blanking.model, blanking.example

    @functools.cached_property
    def clean(self) -> Tensor | None:
        if self.blanking.game.clean is None and reads_answer(self.example):
            return self.model.run(target_logits(self.example))
        return self.blanking.game.clean

    def evidence(self, blanked: Words, row: int) -> Evidence:
        example, (first, stop) = self.example, self.blanking.rows.runs[row]
        words = tuple(self.blanking.text(word).strip() for word in sorted(blanked))
        is_blank = torch.zeros_like(example.special)
        for word in blanked:
            is_blank[slice(*self.blanking.runs[word])] = True
        is_blank &= ~example.special
        tokens = example.tokens.masked_fill(is_blank, blank_token(self.model))
        changed, targets = dataclasses.replace(example, tokens=tokens), slice(first, stop)

        ids = tokens[: example.n_prompt + first].tolist()
        prompt: str | list[int] = ids
        text = self._text(is_blank, len(ids))
        again = self._encoded(text)
        if again is not None and again.tokens.tolist() == ids:
            prompt = text
        elif again is not None and self._may_retokenise(len(ids)):
            prompt, changed = text, self._asked_of(again, first, stop)
            targets = slice(0, stop - first)

        if self.clean is None or not reads_answer(example):
            before, after = (self.blanking.value(one, row) for one in ((), blanked))
            return Evidence(words, prompt, before, after)
        logits = self.model.run(target_logits(changed))
        before, foil_before = self._probabilities(example, self.clean, slice(first, stop))
        after, foil_after = self._probabilities(changed, logits, targets)
        answer = self._name(int(logits[targets.start].argmax()))
        return Evidence(words, prompt, before, after, answer, foil_before, foil_after)

    def rivals(self, row: int) -> tuple[str, ...]:
        """The likeliest first, without the target's own variants in case and spacing."""
        example, first = self.example, self.blanking.rows.cuts[row]
        if self.clean is None or not reads_answer(example):
            return ()
        if example.foil_set:
            return tuple(map(self._name, example.foil_set))
        if example.has_foil:
            return ("".join(map(self._name, example.foil_ids)),)
        if example.head != "softmax":
            return ()
        own = {self._name(id_).strip().casefold() for id_ in example.target_sets[first]}
        names = map(self._name, rivals_of(self.clean, example.target_sets)[first].tolist())
        return tuple(name for name in names if name.strip().casefold() not in own)

    def _probabilities(
        self, example: Example, logits: Float[Tensor, "target vocab"], targets: slice
    ) -> tuple[float, float | None]:
        """Of the target and of its foil."""
        own = example.log_probs(logits)[targets].double().sum()
        if not example.has_foil:
            return float(own.exp()), None
        lead = self.model.run(readouts(example.reading("log_prob"))).sum()
        return float(own.exp()), float((own - lead).exp())

    def _name(self, id_: int) -> str:
        processor = self.model.processor
        if processor.is_classifier:
            return processor.cfg.classes[id_]
        return prompts.labels_after(processor, self.example, [id_])[0]

    def _text(self, is_blank: Bool[Tensor, "pos"], stop: int) -> str:
        """Of the first positions. The tokenizer adds the markers at either end by itself."""
        example, tokenizer = self.example, self.model.processor.tokenizer
        if tokenizer is None:
            return ""
        filler = tokenizer.decode([blank_token(self.model)]).strip()
        typed = [at for at, (start, end) in enumerate(example.offsets[:stop]) if start < end]
        units = characters(example)
        return "".join(
            f" {filler}" * (end - start) if is_blank[start] else label
            for label, (start, end) in zip(units.labels, units.runs, strict=True)
            if typed and typed[0] <= start <= typed[-1]
        )

    def _encoded(self, text: str) -> Example | None:
        try:
            with warnings.catch_warnings(action="ignore", category=MechattrWarning):
                return prompts.encode(self.model.processor, text)
        except MechattrError:  # There is no tokenizer, or nothing but blanks.
            return None

    def _may_retokenise(self, stop: int) -> bool:
        """Many tokenizers join blanks. That is harmless, unless an edit counts on positions."""
        model, example = self.model, self.example
        if model.intervention.edits or model.has_user_hooks() or not reads_answer(example):
            return False
        unchanged = self._encoded(self._text(torch.zeros_like(example.special), stop))
        return unchanged is not None and unchanged.tokens.equal(example.tokens[:stop])

    def _asked_of(self, prompt: Example, first: int, stop: int) -> Example:
        if first == 0:  # It may have a foil, or be a set.
            return dataclasses.replace(self.example, counterfactual=prompt).swapped()
        return prompts.with_target(self.model.processor, prompt, self.example.targets[first:stop])
