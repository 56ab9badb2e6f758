"""Which run of a counterfactual an edit takes its values from."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

from mechattr.core.edges import Rerouting
from mechattr.core.example import Example, Rival
from mechattr.core.intervention import Edit
from mechattr.runtime.batch import Part
from mechattr.runtime.view import View


@dataclass(frozen=True)
class SourceRun:
    prompt: Example = field(compare=False)
    which: Hashable
    """The same for every copy of the prompt, so that they share their passes."""
    under: tuple[Edit, ...] = ()
    first: bool = False
    """Each activation is taken before the edits at its own point, which then act on the patch."""
    answer: tuple[int, ...] = ()
    """The ids that follow the prompt."""
    asked_by: Example | None = field(default=None, compare=False)

    @functools.cached_property
    def example(self) -> Example:
        return self.prompt if self.asked_by is None else self.asked_by.swapped()


def source_run(view: View, part: Part, edit: Edit) -> SourceRun | None:
    """None if it needs no counterfactual, or the example has none. That is never patched itself."""
    prompt = part.example.whole.counterfactual
    if edit.source is None or prompt is None:
        return None
    which = id(prompt.tokens), tuple(prompt.spans.items())
    if edit.source == "plain":
        return SourceRun(prompt, which)
    every = (*view.intervention.edits, *part.edits.edits)
    under = tuple(other for other in every if other.source is None and other.variants is None)
    if not isinstance(edit.site, Rerouting):
        return SourceRun(prompt, which, under, first=True)
    sequence = part.example if isinstance(part.example, Rival) else part.example.whole
    answer = tuple(sequence.tokens[sequence.n_prompt :].tolist())
    under = tuple(other for other in under if not other.of_tokens)
    return SourceRun(prompt, which, under, answer=answer, asked_by=sequence)
