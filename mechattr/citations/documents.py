"""From a prompt and its documents to sources: sentences, with their characters and their tokens."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mechattr.core.example import Chat, Example, Span, is_chat
from mechattr.core.units import sentences
from mechattr.support.errors import MechattrError
from mechattr.text.prompts import Processor, encode, require_near_fit, with_plain_content

Name = str | int
"""A document's key, or its index in a list."""
ANSWER_CUE = "\nAnswer:"


class Source(NamedTuple):
    document: Name
    characters: Span
    """In the document."""
    positions: Span


def named(documents: Mapping[Any, str] | Sequence[str]) -> dict[Name, str]:
    is_several = isinstance(documents, Mapping | Sequence) and not isinstance(documents, str)
    if not (is_several and documents):
        raise MechattrError("Give the documents as a list of texts, or a dict from names to texts.")
    found = dict(documents if isinstance(documents, Mapping) else enumerate(documents))
    for name, text in found.items():
        if not isinstance(name, str | int):
            raise MechattrError(f"A document's name is text or a whole number, not {name!r}.")
        if not isinstance(text, str):
            raise MechattrError(f"The document {name!r} is a {type(text).__name__}. Give its text.")
        if not text.strip():
            raise MechattrError(f"The document {name!r} is empty. Leave it out.")
    return found


def with_documents(
    processor: Processor, prompt: str | Chat, documents: Mapping[Name, str]
) -> tuple[Example, list[Source]]:
    """The prompt as the model gets it, and its sources in order.

    If it holds none of the documents, it is the question, and they are laid out before it.
    """
    chat = [with_plain_content(message) for message in prompt] if is_chat(prompt) else None
    typed = prompt if chat is None else "\n".join(message["content"] for message in chat)
    if not (isinstance(typed, str) and typed.strip()):
        raise MechattrError("The prompt must be a question or a chat, and not empty.")
    for text in (typed, "\n".join(dict.fromkeys(documents.values()))):
        require_near_fit(processor, text)
    places = _places(typed, documents)
    if not places:
        _require_no_excerpt(typed, documents)
        prompt = _laid_out(processor, chat or typed, documents)
    elif absent := _absent(documents, places):
        raise MechattrError(
            f"The prompt holds some of the documents, but not {absent}. Put them all into it, or "
            "none. Only their white space may differ."
        )
    example = encode(processor, prompt)
    sources = _sources(example, documents, _places(example.text, documents))
    sources = [one for one in sources if not example.special[slice(*one.positions)].all()]
    if absent := _absent(documents, sources):
        raise MechattrError(
            f"The chat template changes {absent}, leaves it out, or begins the answer with it. Put "
            "it into a user's message."
        )
    return example, sources


def _laid_out(processor: Processor, question: Any, documents: Mapping[Name, str]) -> str | Chat:
    """With no names: a model could take its answer from one, and no source would get the credit."""
    context = "".join(f"{text.strip()}\n\n" for text in documents.values())
    if isinstance(question, str) and not processor.tokenizer.chat_template:
        is_asked = question.rstrip().endswith("?")
        return context + (f"Question: {question.strip()}{ANSWER_CUE}" if is_asked else question)
    chat = [{"role": "user", "content": question}] if isinstance(question, str) else list(question)
    users = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if not users:
        raise MechattrError("The chat has no user's message to put the documents into. Add one.")
    chat[users[-1]] = chat[users[-1]] | {"content": context + chat[users[-1]]["content"]}
    return chat


class _Place(NamedTuple):
    document: Name
    characters: list[int]
    """Where in the text each of the document's characters is, but for its white space."""


def _visible(text: str) -> list[int]:
    return [at for at, character in enumerate(text) if not character.isspace()]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _places(text: str, documents: Mapping[Name, str]) -> list[_Place]:
    """Every copy of each. The longest go first, since one document may quote another."""
    visible, squeezed, places = _visible(text), _squeezed(text), []
    is_taken = bytearray(len(squeezed))
    namesakes: dict[str, list[Name]] = {}
    for name, document in documents.items():
        namesakes.setdefault(_squeezed(document), []).append(name)
    for wanted in sorted(namesakes, key=len, reverse=True):
        names, copies, start = namesakes[wanted], 0, squeezed.find(wanted)
        while start >= 0:
            stop = start + len(wanted)
            if is_taken.find(1, start, stop) < 0 and _cuts_no_word(text, visible[start:stop]):
                is_taken[start:stop] = b"\1" * len(wanted)
                places.append(_Place(names[copies % len(names)], visible[start:stop]))
                copies += 1
            start = squeezed.find(wanted, start + 1)
    return sorted(places, key=lambda place: place.characters[0])


def _cuts_no_word(text: str, characters: Sequence[int]) -> bool:
    """Documents that are joined with nothing between are still found, by their length."""
    ends = (text[max(at - 1, 0) : at + 1] for at in (characters[0], characters[-1] + 1))
    return len(characters) > 20 or not any(len(end) == 2 and end.isalnum() for end in ends)


def _absent(documents: Mapping[Name, str], places: Sequence[_Place | Source]) -> str:
    present = {place.document for place in places}
    return ", ".join(repr(name) for name in documents if name not in present)


def _require_no_excerpt(prompt: str, documents: Mapping[Name, str]) -> None:
    """A second copy would stand in for each deleted sentence, and nothing would be cited."""
    squeezed = _squeezed(prompt)
    for name, text in documents.items():
        if len(squeezed) < len(_squeezed(text)) / 2:
            continue
        own = [_squeezed(text[start:end]) for start, end in sentences(text)]
        if 2 * sum(len(one) for one in own if one in squeezed) > sum(map(len, own)):
            raise MechattrError(
                f"The prompt holds most of the document {name!r}, but not all. Give the text that "
                "is in the prompt as the document."
            )


def _sources(
    example: Example, documents: Mapping[Name, str], places: Sequence[_Place]
) -> list[Source]:
    found, in_prompt = [], []
    for name, characters in places:
        text, visible = documents[name], _visible(documents[name])
        for start, end in sentences(text):
            first, last = bisect.bisect_left(visible, start), bisect.bisect_left(visible, end) - 1
            found.append((name, (visible[first], visible[last] + 1)))
            # The white space up to the document's next sentence is deleted with this one.
            is_last = last + 1 == len(characters)
            stop = characters[last] + 1 if is_last else characters[last + 1]
            in_prompt.append((characters[first], stop))
    pairs = zip(found, token_runs(example, in_prompt), strict=True)
    # A sentence with no token of its own, such as a lone bracket, goes with the one before it.
    return [Source(*source, run) for source, run in pairs if run[0] < run[1]]


def token_runs(example: Example, spans: Sequence[Span]) -> list[Span]:
    """The positions of rising spans of characters. A token that two share goes to the first."""
    trimmed = [example.trimmed_offsets(at) for at in range(len(example.tokens))]
    starts, ends = [start for start, _ in trimmed], [end for _, end in trimmed]
    runs, taken = [], 0
    for start, end in spans:
        first = max(taken, bisect.bisect_right(ends, start))
        taken = max(first, bisect.bisect_left(starts, end))
        runs.append((first, taken))
    return runs


def question_in(example: Example, sources: Sequence[Source]) -> str:
    """The prompt's own words, with an ellipsis where documents lie between them."""
    in_documents = {at for source in sources for at in range(*source.positions)}
    pieces, cursor = [], 0
    for at in range(example.n_prompt):
        end = example.offsets[at][1]
        own = example.text[cursor:end] if not example.special[at] else " "
        pieces.append("\0" if at in in_documents else own)
        cursor = end
    between = (" ".join(piece.split()) for piece in "".join(pieces).split("\0"))
    return " … ".join(filter(None, between))
