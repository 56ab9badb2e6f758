"""`ma.cite`, in four steps.

1. Find the documents' sentences in the prompt, and the claims in the answer.
2. Shortlist sentences with a method that takes about one pass for all the claims.
3. Delete each of those, and all the documents. Every pass gives every claim's loss.
4. Delete each claim's best sentences together, since a fact that is stated twice survives either.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.citations.documents import (
    ANSWER_CUE,
    Source,
    named,
    question_in,
    token_runs,
    with_documents,
)
from mechattr.citations.result import Citation, Citations, Claim
from mechattr.core.example import Chat, Example, Span, only_place
from mechattr.core.units import Splitter, Units, checked_spans, clauses, words
from mechattr.games.tokens import TokenGame
from mechattr.methods.base import Method
from mechattr.methods.cage import attribute_by
from mechattr.methods.grad_ellm import GradELLM
from mechattr.runtime.checks import check, require_model
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError

_MATTERS = math.log(2)
"""A deletion matters if it halves the claim's probability."""
_SHARE_OF_THE_BEST = 0.2
"""Beside a far larger drop, a small one is what deleting any sentence does to a long claim."""
_SHARE_OF_THE_WHOLE = 0.25
"""If no sentence carries this much of a claim's dependence, some may stand in for each other."""
_MOST_COPIES = 3
_LEAST_FOR_A_CLAIM = 2


def cite(
    model: Model,
    prompt: str | Chat,
    documents: Mapping[Any, str] | Sequence[str],
    answer: str | None = None,
    *,
    claims: Splitter | Sequence[str] | None = None,
    method: Method | None = None,
    shortlist: int = defaults.SHORTLIST,
    max_tokens: int | None = None,
    regenerate: bool = False,
) -> Citations:
    """The sentences of the documents that each claim of the answer rests on.

    The documents may lie in any message of the prompt. If none does, the prompt is the question,
    and they are laid out before it, as a user's message if the model has a chat template. The
    `answer` is by default the model's own, of up to `max_tokens`.

    `claims` are pieces of the answer, or a splitter such as `ma.sentences`; by default, its
    clauses. `method` shortlists `shortlist` sentences, or more if each claim's best need it, which
    are then confirmed by deleting them. By default the recommended Grad-ELLM takes turns at that
    with the words that a sentence and a claim share. With `regenerate` the model answers again
    without the cited sentences.
    """
    require_model(model)
    if model.is_classifier:
        raise MechattrError("A classifier writes no answer to cite. Use ma.explain.")
    if not isinstance(shortlist, int) or shortlist < 1:
        raise MechattrError(f"The shortlist must be 1 sentence or more, not {shortlist!r}.")
    texts = named(documents)
    start, sources = with_documents(model.processor, prompt, texts)
    example = _answered(model, start, answer, max_tokens)
    answer = example.output.strip() if answer is None else answer
    spans = _claim_spans(answer, claims)
    example, runs = _with_spans(example, sources, answer, spans)
    check(model, example)

    names = tuple(name for name in example.spans if name != "context")
    scored = attribute_by(names, method or GradELLM.recommended(), model, example)
    rows = scored.rows.owners[[first for first, _ in runs]]
    columns = scored.columns.owners[[source.positions[0] for source in sources]]
    scores = scored.scores[rows][:, columns]

    passages = [texts[source.document][slice(*source.characters)] for source in sources]
    rankings = [scores]
    if method is None:
        rankings.append(_shared_words([answer[slice(*span)] for span in spans], passages))

    deletions, chosen = Deletions(model, example, sources, runs), _shortlisted(rankings, shortlist)
    deletions.run([*([source] for source in chosen), deletions.everything])
    found, all_cited = [], set[int]()
    for claim, (first, stop) in enumerate(spans):
        tested = {}
        for number in sorted(chosen, key=lambda source: -deletions.drop(claim, [source])):
            name, characters, _ = sources[number]
            figures = float(scores[claim, number]), deletions.drop(claim, [number])
            tested[number] = Citation(name, *characters, passages[number], *figures)
        cited = _confirmed(deletions, claim, tested)
        all_cited |= cited
        found.append(_claim(deletions, claim, answer, (first, stop), tested, cited))

    again = None
    if regenerate:
        kept = start.tokens[deletions.kept(all_cited)[: start.n_prompt]]
        again = _own_answer(model, kept.tolist(), max_tokens).output.strip()
    made_by = scored.method, scored.settings, model.origin()
    question = question_in(example, sources)
    return Citations(question, answer, texts, tuple(found), again, example.cut_off, *made_by)


def _answered(model: Model, prompt: Example, answer: str | None, max_tokens: int | None) -> Example:
    if answer is None:
        example = _own_answer(model, prompt, max_tokens)
        if not example.output.strip():
            raise MechattrError(
                "The model's answer is empty. Ask in other words, or give `answer`."
            )
        return example
    if not (isinstance(answer, str) and answer.strip()):
        raise MechattrError("The answer must be text, and not empty. Leave it out for the model's.")
    is_apart = answer[0].isspace() or model.has_encoder or not prompt.text.endswith(ANSWER_CUE)
    return model.example(prompt, answer if is_apart else f" {answer}")


def _own_answer(model: Model, prompt: Any, max_tokens: int | None) -> Example:
    """A model with no chat template would go on to ask itself more, so its answer is one line."""
    example = model.generate(prompt, max_tokens)
    if not example.prompt.endswith(ANSWER_CUE):
        return example
    labels = example.target_labels
    for at, label in enumerate(labels):
        if "\n" in label and "".join(labels[:at]).strip():
            return model.example(example, example.targets[: at + bool(label.split("\n")[0])])
    return example


def _claim_spans(answer: str, claims: Splitter | Sequence[str] | None) -> list[Span]:
    """Their characters, in order and with no white space around them."""
    if claims is None or callable(claims):
        spans = checked_spans(claims or clauses, answer)
        spans = [(a, b) for a, b in spans if any(map(str.isalnum, answer[a:b]))] or spans
    else:
        pieces = [claims] if isinstance(claims, str) else claims
        spans = sorted(only_place(answer, piece) for piece in pieces)
    if not spans:
        raise MechattrError("There is no claim to cite. Give at least one piece of the answer.")
    return [(b - len(answer[a:b].lstrip()), a + len(answer[a:b].rstrip())) for a, b in spans]


def _with_spans(
    example: Example, sources: Sequence[Source], answer: str, claims: Sequence[Span]
) -> tuple[Example, list[Span]]:
    """The example with a span for each source and claim, and each claim's run of targets."""
    # The output may differ from the answer by a space at its start.
    shift = len(example.text) - len(example.output.lstrip()) - (len(answer) - len(answer.lstrip()))
    if example.output.strip() != answer.strip():
        raise MechattrError(
            f"The tokenizer turns this answer into {example.output!r}. Give it in that form."
        )
    runs = token_runs(example, [(start + shift, end + shift) for start, end in claims])
    for index, (start, end) in enumerate(claims):
        if runs[index][0] == runs[index][1] or (index and start < claims[index - 1][1]):
            raise MechattrError(
                f"The claim {answer[start:end]!r} overlaps the one before it. Shorten one of them."
            )
    spans = {f"source {number}": source.positions for number, source in enumerate(sources)}
    spans |= {f"claim {number}": run for number, run in enumerate(runs)}
    spans["context"] = sources[0].positions[0], sources[-1].positions[1]
    targets = [(first - example.n_prompt, stop - example.n_prompt) for first, stop in runs]
    return dataclasses.replace(example, spans=spans), targets


def _shared_words(claims: Sequence[str], sources: Sequence[str]) -> Float[Tensor, "claim source"]:
    """Of the words that either has, the share that both have."""

    def words_of(text: str) -> set[str]:
        pieces = (text[start:end].casefold() for start, end in words(text))
        return {piece for piece in pieces if any(map(str.isalnum, piece))}

    theirs = list(map(words_of, sources))
    return torch.tensor(
        [[len(own & x) / max(1, len(own | x)) for x in theirs] for own in map(words_of, claims)]
    )


def _shortlisted(rankings: Sequence[Float[Tensor, "claim source"]], count: int) -> list[int]:
    """Every claim's best by each ranking in turn, then every claim's second best, and so on."""
    orders = torch.stack([one.argsort(dim=1, descending=True, stable=True) for one in rankings])
    chosen: dict[int, None] = {}
    for turn, sources in enumerate(einops.rearrange(orders, "by claim rank -> (rank by) claim")):
        for source in sources.tolist():
            if len(chosen) < count or turn < min(count, _LEAST_FOR_A_CLAIM):
                chosen[source] = None
    return list(chosen)


class Deletions:
    """Each claim's loss of log-probability without some sources, given by their numbers."""

    def __init__(
        self, model: Model, example: Example, sources: Sequence[Source], claims: Sequence[Span]
    ) -> None:
        self.model, self.example, self.sources, self.claims = model, example, sources, claims
        self.everything = frozenset(range(len(sources)))
        self._found: dict[frozenset[int], Tensor] = {}

    def run(self, sets: Iterable[Collection[int]]) -> None:
        """Those that are run at once share the pass up to their first deletion."""
        wanted = dict.fromkeys(frozenset(one) for one in [(), *sets])
        new = [one for one in wanted if one not in self._found]
        if not new:
            return
        example, tokens = self.example, Units.each(self.example.labels)

        def read(logits: Tensor) -> Tensor:
            is_top = logits.argmax(dim=-1) == torch.tensor(example.targets, device=logits.device)
            return torch.stack([example.log_probs(logits), is_top], dim=-1)

        game = TokenGame.of(self.model, example, tokens, torch.ones(len(tokens)).bool(), "delete")
        found = self.model.run(game.plan(torch.stack(list(map(self.kept, new))), read=read))
        self._found.update(zip(new, found.cpu().double(), strict=True))

    def kept(self, deleted: Collection[int]) -> Bool[Tensor, "pos"]:
        """With every source go the blank lines between documents, which leaves the question."""
        kept, labels = torch.ones(len(self.example.tokens), dtype=torch.bool), self.example.labels
        is_all = len(deleted) == len(self.sources)
        for number in deleted:
            first, stop = self.sources[number].positions
            while is_all and stop < self.example.n_prompt and labels[stop].isspace():
                stop += 1
            kept[first:stop] = False
        return kept | self.example.special

    def drop(self, claim: int, deleted: Collection[int]) -> float:
        self.run([deleted])
        lost = self._found[frozenset()] - self._found[frozenset(deleted)]
        return float(lost[slice(*self.claims[claim]), 0].sum())

    def is_said_anyway(self, claim: int) -> bool:
        """Whether, with no documents, the claim is about as likely, or is what the model writes."""
        is_top = self._found[self.everything][slice(*self.claims[claim]), 1]
        return self.drop(claim, self.everything) < _MATTERS or bool(is_top.all())


def _confirmed(deletions: Deletions, claim: int, tested: Mapping[int, Citation]) -> set[int]:
    """The sources that matter alone. If those carry little, also some that matter only together."""
    if deletions.is_said_anyway(claim):
        return set()
    drop = functools.partial(deletions.drop, claim)
    best = max(one.drop for one in tested.values())
    least = max(_MATTERS, _SHARE_OF_THE_BEST * best)
    alone = {number for number, one in tested.items() if one.drop >= least}
    if alone and best >= _SHARE_OF_THE_WHOLE * drop(deletions.everything):
        return alone
    by_score = sorted(tested, key=lambda number: -tested[number].score)
    for count in range(2, _MOST_COPIES + 1):
        together = alone.union(by_score[:count])
        apart = sum(max(0, tested[number].drop) for number in together)
        if len(together) > 1 and together != alone and drop(together) >= _MATTERS + 2 * apart:
            for number in sorted(together - alone):
                if drop(together - {number}) >= drop(together) / 2:
                    together.remove(number)
            return together
    return alone


def _claim(
    deletions: Deletions,
    claim: int,
    answer: str,
    span: Span,
    tested: Mapping[int, Citation],
    cited: set[int],
) -> Claim:
    return Claim(
        answer[slice(*span)],
        *span,
        "cited" if cited else "independent" if deletions.is_said_anyway(claim) else "spread",
        citations=tuple(one for number, one in tested.items() if number in cited),
        others=tuple(one for number, one in tested.items() if number not in cited),
        drop_together=deletions.drop(claim, cited) if cited else None,
        drop_without_documents=deletions.drop(claim, deletions.everything),
    )
