"""Parts of an example's text: words, sentences and named spans, found by their characters.

Named spans also say which position of a prompt answers to which of its counterfactual.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import regex
import sentencex
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechattr.core.example import Example, Piece, Span
from mechattr.support.errors import MechattrError, unknown

Splitter = Callable[[str], Sequence[Span]]
Grouping = Splitter | Mapping[str, Piece] | Sequence[str] | None
"""A splitter, named pieces of the text, names of the example's spans, or None for tokens."""

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""The scripts that put no space between words."""
_LETTER = rf"(?:(?!{UNSPACED})\w)"
_WORD = regex.compile(rf"{_LETTER}+(?:(?:['’-]|(?<=\d)[.,](?=\d)){_LETTER}+)*|(?=\S)\X")
# sentencex ends no sentence between two of these, however far apart they are.
_ENCLOSING = regex.compile(r"""(?!(?<=\w)['’]\w)["'`\p{Pi}\p{Pf}\p{Ps}\p{Pe}]""")
_CLOSING = regex.compile(r"""["'`\p{Pi}\p{Pf}\p{Pe}]*""")
_SPACE = regex.compile(r"\s*")
# Where a sentence ends whatever follows: a line break, a CJK stop, either side of a <think> tag.
_SURE_BREAK = regex.compile(r"\n|[。！？]+[”」』）]*|</?think>|(?=</?think>)")
_CONJUNCTION = r"(?:and|but|while|whereas|although|though|because|so)\s"
# A comma before a number is that of a date.
_JOINT = regex.compile(rf"[,;:]\s+(?!\d)|\s[–—]\s|\s(?={_CONJUNCTION})")
_WORDS_IN_A_CLAUSE = 4
_LIST_NUMBER = regex.compile(r"(?:\s*\d+\.\s)?")


Stretch = tuple[str, str]
"""("in", name) is a span; ("after", name) what follows it, or with no name the beginning."""


def words(text: str) -> list[Span]:
    """Runs of letters and digits, and each other mark on its own. `don't` and `3.5` are one.

    In Chinese, Japanese, Thai and other scripts without spaces, each character is a word.
    """
    return [match.span() for match in _WORD.finditer(text)]


def sentences(text: str) -> list[Span]:
    """Sentences by the English rules of sentencex. A line break also ends one."""
    cuts = sorted({0, len(text), *(match.end() for match in _SURE_BREAK.finditer(text))})
    spans: list[Span] = []
    for start, end in itertools.pairwise(cuts):
        body = _LIST_NUMBER.match(text, start, end).end()
        ends = [body + at for at in _sentence_ends(text[body:end])]
        spans += itertools.pairwise([start, *ends, end])
    return [(start, end) for start, end in spans if text[start:end].strip()]


def clauses(text: str) -> list[Span]:
    """Sentences, cut where a comma or an English conjunction has a few words on either side."""
    spans: list[Span] = []
    for start, end in sentences(text):
        for joint in _JOINT.finditer(text, start, end):
            sides = text[start : joint.start()], text[joint.end() : end]
            if all(len(side.split()) >= _WORDS_IN_A_CLAUSE for side in sides):
                spans.append((start, joint.end()))
                start = joint.end()
        spans.append((start, end))
    return spans


def _sentence_ends(line: str) -> list[int]:
    """All but the last. Quotes and brackets are hidden, and then go with what they close."""
    bare, ends = _ENCLOSING.sub(" ", line), []
    for one in sentencex.get_sentence_boundaries("en", bare)[:-1]:
        stop = one["start_index"] + len(bare[one["start_index"] : one["end_index"]].rstrip())
        closed = _CLOSING.match(line, stop).end()
        end = _SPACE.match(line, closed).end()
        # As in: "Stop!" he said.
        goes_on = closed > stop and not (end > closed and not line[end : end + 1].islower())
        if end < len(line) and not goes_on:
            ends.append(end)
    return ends


@dataclass(frozen=True)
class Units:
    """A partition of an axis into labelled runs: unit i is `cuts[i]:cuts[i + 1]`."""

    labels: tuple[str, ...]
    cuts: tuple[int, ...]

    @classmethod
    def each(cls, labels: Sequence[str]) -> "Units":
        return cls(tuple(labels), tuple(range(len(labels) + 1)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def runs(self) -> list[Span]:
        return list(itertools.pairwise(self.cuts))

    @property
    def owners(self) -> Tensor:
        """The unit of each position."""
        return torch.repeat_interleave(torch.tensor(self.cuts).diff())

    def any(self, flags: Bool[Tensor, "pos"]) -> Bool[Tensor, "unit"]:
        return torch.bincount(self.owners[flags], minlength=len(self)) > 0


def group(example: Example, grouping: Grouping) -> Units:
    """Put each token in exactly one unit.

    No unit crosses from special tokens to text or from prompt to target, unless it is a named
    span. What named spans leave over becomes units too, so that totals are kept.
    """
    if grouping is None:
        return Units.each(example.labels)
    regions = _regions(example)
    if callable(grouping):
        cuts = {cut for run in regions for cut in _split(example, run, grouping)}
        return _label(example, cuts, {})
    named = named_runs(example, grouping)
    inside = {position for first, stop in named for position in range(first + 1, stop)}
    return _label(example, {cut for run in (*regions, *named) for cut in run} - inside, named)


def output_units(example: Example, units: Units) -> Units:
    """The part of a partition of the positions that covers the targets."""
    if example.is_classification:
        return Units.each(example.row_labels)
    start = example.n_prompt
    kept = [index for index, (_, stop) in enumerate(units.runs) if stop > start]
    runs = [(max(first, start) - start, stop - start) for first, stop in units.runs[kept[0] :]]
    # A contrast keeps its pairing in view.
    paired = example.row_labels != example.labels[start:]
    labels = [
        "".join(example.row_labels[slice(*run)]).strip() if paired else units.labels[index]
        for index, run in zip(kept, runs, strict=True)
    ]
    return Units(tuple(labels), (0, *(stop for _, stop in runs)))


def output_rows(example: Example, grouping: Grouping) -> Units:
    """The targets, grouped. Named pieces of the text are sought in the output."""
    if isinstance(grouping, Mapping) and not example.is_classification:
        runs = {
            name: range(*example.locate_in_output(where)) if isinstance(where, str) else where
            for name, where in grouping.items()
        }
        return output_units(example, group(example, runs))
    return output_units(example, group(example, grouping))


def snapped(units: Units, to: Units, is_blank: Sequence[bool]) -> Units:
    """With each cut moved across white space, if it then meets a cut of `to`.

    A sentence takes the blank lines that follow it, and a named span does not.
    """
    known, cuts = set(to.cuts), []
    for cut in units.cuts:
        later = earlier = cut
        while later not in known and is_blank[later]:
            later += 1
        while earlier not in known and is_blank[earlier - 1]:
            earlier -= 1
        cuts.append(next((at for at in (later, earlier) if at in known), cut))
    runs = zip(units.labels, itertools.pairwise(cuts), strict=True)
    labels = tuple(label for label, (first, stop) in runs if first < stop)
    return Units(labels, tuple(dict.fromkeys(cuts)))


def characters(example: Example) -> Units:
    """Tokens, with the byte pieces of one character joined: the finest units that can be read."""
    offsets = example.offsets
    cuts = [at for at in range(1, len(offsets)) if offsets[at][0] >= offsets[at - 1][1]]
    runs = list(itertools.pairwise([0, *cuts, len(offsets)]))
    return Units(tuple(text_of(example, run) for run in runs), (0, *cuts, len(offsets)))


def _regions(example: Example) -> list[Span]:
    changes = example.special.diff().nonzero().flatten() + 1
    cuts = {0, example.n_prompt, len(example.tokens), *changes.tolist()}
    return list(itertools.pairwise(sorted(cuts)))


def _split(example: Example, region: Span, splitter: Splitter) -> list[int]:
    first, stop = region
    if example.special[first]:
        return [first, stop]
    begin, end = example.offsets[first][0], example.offsets[stop - 1][1]
    spans = checked_spans(splitter, example.text[begin:end])
    starts = [begin + start for start, _ in spans]
    is_start, cuts, current = set(starts), [first, stop], None
    for position in range(first, stop):
        start, token_end = example.trimmed_offsets(position)
        if example.has_encoder and example.text[start:token_end] == " " and token_end < end:
            start = token_end  # T5 begins many words with a token that is only a space.
        elif example.text[start:token_end].isspace() and start not in is_start:
            continue  # It stays with what it follows.
        # Even numbers are the splitter's pieces, and odd ones what they leave out.
        piece = bisect.bisect_right(starts, start)
        unit = 2 * piece + (not piece or start >= begin + spans[piece - 1][1])
        whole = example.offsets[position][0] >= example.offsets[position - 1][1]
        if current is not None and unit > current and whole:
            cuts.append(position)
        current = max(current or 0, unit)
    return cuts


def checked_spans(splitter: Splitter, text: str) -> list[Span]:
    found = splitter(text)
    try:
        spans = sorted((operator.index(start), operator.index(end)) for start, end in found)
        if all(0 <= start <= end <= len(text) for start, end in spans):
            return spans
    except (TypeError, ValueError):
        pass
    raise MechattrError(
        "A function for `units` must give the (start, end) characters of each unit in the text "
        f"that it gets. This one gave {str(found)[:80]} for {len(text)} characters."
    )


def named_runs(example: Example, spans: Mapping[str, Piece] | Sequence[str]) -> dict[Span, str]:
    if isinstance(spans, str) or not isinstance(spans, Mapping | Sequence) or not spans:
        raise MechattrError(
            f"Cannot group by {spans!r}. Give ma.words, ma.sentences, a list of the example's "
            "span names, or a dict from names to pieces of the text."
        )
    if isinstance(spans, Mapping):
        runs = [(example.locate(where), name) for name, where in spans.items()]
    else:
        if strangers := [name for name in spans if name not in example.spans]:
            raise unknown("span", strangers[0], example.spans)
        runs = [(example.spans[name], name) for name in spans]
    for (before, one), (after, other) in itertools.pairwise(sorted(runs)):
        if after[0] < before[1]:
            raise MechattrError(f"Spans {one!r} and {other!r} share a token. Shorten one of them.")
    return dict(runs)


def _label(example: Example, cuts: set[int], names: Mapping[Span, str]) -> Units:
    ordered = tuple(sorted(cuts))
    texts = {run: text_of(example, run) for run in itertools.pairwise(ordered)}
    return Units(
        tuple(names.get(run, text.strip() or text) for run, text in texts.items()), ordered
    )


def text_of(example: Example, run: Span) -> str:
    first, stop = run
    text = example.text[example.offsets[first][0] : example.offsets[stop - 1][1]]
    return text or "".join(example.labels[first:stop])


def stretches(example: Example, names: set[str]) -> dict[Stretch, Span]:
    """The prompt, cut at both ends of the spans of these names. Some stretches are empty."""
    spans = sorted((example.spans[name], name) for name in names)
    for (earlier, name), (later, next_name) in itertools.pairwise(spans):
        if earlier[1] > later[0]:
            raise MechattrError(
                f"The spans {name!r} and {next_name!r} overlap in {example.prompt!r}, so they do "
                "not cut it into parts. Leave one of them out."
            )
    found, previous, at = {}, "", 0
    for (first, stop), name in spans:
        found["after", previous], found["in", name] = (at, first), (first, stop)
        previous, at = name, stop
    return found | {("after", previous): (at, example.n_prompt)}


def prompt_spans(example: Example) -> list[str]:
    """Their names, from left to right."""
    names = [name for name, (_, stop) in example.spans.items() if stop <= example.n_prompt]
    return sorted(names, key=example.spans.__getitem__)


def aligned(example: Example) -> Int[Tensor, "pos"]:
    """For each position, the one in `example.swapped()` that stands in for it.

    Prompts of unequal length must differ in length only inside spans that both have. Such a span
    is aligned at its end, and tokens that are left over take its first token in the other.
    """
    other, positions = example.require_counterfactual(), torch.arange(len(example.tokens))
    if other.n_prompt == example.n_prompt:
        return positions
    names = set(prompt_spans(example)) & set(other.spans)
    own, theirs = stretches(example, names), stretches(other, names)
    problem = (
        f"{example.prompt!r} has {example.n_prompt} tokens, but its counterfactual {other.text!r} "
        f"has {other.n_prompt}"
    )
    if list(own) != list(theirs):
        raise MechattrError(f"{problem}, and their spans are in different orders. Reorder them.")
    moved = positions + other.n_prompt - example.n_prompt
    for stretch, (first, stop) in own.items():
        begin, end = theirs[stretch]
        if stretch[0] == "after" and stop - first != end - begin:
            where = (
                text_of(example, (first, stop)) if first < stop else text_of(other, (begin, end))
            )
            outside = f", and no span covers the difference in {where!r}" if names else ""
            raise MechattrError(
                f"{problem}{outside}. Choose words with as many tokens, or align the two by naming "
                "the words that differ in `spans`."
            )
        moved[first:stop] = torch.arange(end - (stop - first), end).clamp(min=begin)
    return moved
