"""Results on standard output, in colour where that is a terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mechattr.core.example import Example
from mechattr.core.results import Attribution, Score, chosen_rows
from mechattr.core.units import text_of
from mechattr.explanations.explain import Explanation, foot, method_names
from mechattr.explanations.verdict import percent
from mechattr.interactions.spectrum import Spectrum
from mechattr.lenses.patchscope import Reading, Readings
from mechattr.methods.cage import Graph, node_name
from mechattr.runtime.model import Model
from mechattr.support.errors import inert
from mechattr.viz.caption import fit_of, headings, one_line, readable
from mechattr.viz.sheet import NEGATIVE, POSITIVE


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def answer(model: Model, example: Example) -> None:
    if example.head == "value":
        figure = f"value {model.score(example.without_foil().reading('logit')):.2f}"
    else:
        figure = percent(float(model.log_probs(example).double().sum().exp()))
    print(inert(f'Answer: "{one_line(example.output, 2000)}" ({figure})'))


def coloured(attribution: Attribution, special: bool) -> None:
    """For each target, the text that it sees, then its three strongest units."""
    shown, console = readable(attribution), _console()
    example, columns = shown.example, shown.columns
    console.print(f"\n{shown.method}", style="bold")
    kept = shown.visible & (columns.any(~example.special) | special)
    for label, scores, seen in zip(shown.target_labels, shown.scores, kept, strict=True):
        indices, line = seen.nonzero()[:, 0].tolist(), Text()
        limit = float(scores[seen].abs().max()) or 1.0
        for index in indices:
            if index > indices[0] and not seen[index - 1]:
                line.append(" … ")  # Template tokens were left out here.
            strength = 0.75 * float(scores[index].abs()) / limit
            tint = NEGATIVE if scores[index] < 0 else POSITIVE
            rgb = ",".join(str(round(255 + (channel - 255) * strength)) for channel in tint)
            line.append(inert(text_of(example, columns.runs[index])), style=f"black on rgb({rgb})")
        top = sorted(indices, key=lambda index: -float(scores[index].abs()))[:3]
        named = ", ".join(f"{one_line(shown.labels[index])} {scores[index]:.3g}" for index in top)
        console.print("  ", line, inert(f" → {one_line(label)}   [{named}]"), sep="")


def graph(graph: Graph, of: Any, top: int) -> None:
    """The prompt nodes with the most credit, and the strongest paths from them."""
    n = graph.n_prompt
    for row in chosen_rows(graph.base, of):
        print(inert(f"\n{node_name(n + row, n)}: {one_line(graph.labels[n + row], 200)}"))
    total, direct = graph.sources(of), graph.sources(of, "row")
    sources = [
        [node_name(at, n), f"{total[at]:.3g}", f"{direct[at]:.3g}", one_line(graph.labels[at], 80)]
        for at in total.abs().argsort(descending=True, stable=True)[:top].tolist()
    ]
    lines([["source", "total", "direct", "text"], *sources])
    paths = graph.paths(of, top)
    for nodes, weight in paths:
        print(f"{weight:9.3g}  {' → '.join(node_name(node, n) for node in nodes)}")
    for node in sorted({node for path in paths for node in path.nodes[1:-1]}):
        print(inert(f"{node_name(node, n):>9}: {one_line(graph.labels[node], 80)}"))


def interactions(spectrum: Spectrum, order: int, top: int) -> None:
    print(f"{fit_of(spectrum)}, on {len(spectrum.players)} players")
    singles = [[one_line(x.names[0], 80), f"{x.score:+.3g}"] for x in spectrum.strongest(1, top)]
    lines([["alone", "Shapley value"], *singles])
    sets = [
        [" + ".join(map(one_line, one.names)), f"{one.score:+.3g}", one.kind, str(one.players)]
        for one in spectrum.strongest(order, top)
    ]
    if sets:
        lines([["together", "interaction", "kind", "players"], *sets])
    else:
        print(f"No interaction of {order} players was found.")


def readings(patched: Readings, contrasted: Readings) -> None:
    pairs = list(zip(patched, contrasted, strict=True))
    rows = [
        [_layers(one), *(one_line(text, 200) for text in (one.unpatched, one.text, other.text))]
        for one, other in pairs
    ]
    lines([["layer", "unpatched", "patched", "BALOR"], *rows], patched.title)
    if unpatched := pairs[0][0].unpatched_answers:
        names = [inert(one_line(answer.strip(), 40)) for answer in unpatched]
        rows = [["no patch", *_shares(unpatched), *[""] * len(names)]]
        rows += [[_layers(a), *_shares(a.answers), *_shares(b.answers)] for a, b in pairs]
        header = ["layer", *names, *(f"{name}, BALOR" for name in names)]
        lines([header, *rows], "Each answer's probability, given that one of them is said")


def _layers(one: Reading) -> str:
    return str(one.layer) if one.layer == one.into_layer else f"{one.layer} → {one.into_layer}"


def _shares(answers: dict[str, float]) -> list[str]:
    return [f"{share:.2f}" for share in answers.values()]


def table(scores: Sequence[Sequence[Score]]) -> None:
    if not scores:
        return
    figures = [[row[0].method, *(f"{score.value:.3f}" for score in row)] for row in scores]
    lines([["method", *headings(scores[0])], *figures])
    for metric in dict.fromkeys(score.metric for score in scores[0] if "(" in score.metric):
        print(metric)
    for score in (score for row in scores for score in row if score.flags):
        print(f"{score.method}, {score.metric.partition('(')[0]}: {'; '.join(score.flags)}")


def verdicts(explanations: Sequence[Explanation]) -> None:
    for name, one in zip(method_names(explanations), explanations, strict=True):
        if one.verdict:
            print(inert(f"\nVerdict on {name}" if len(explanations) > 1 else "\nVerdict"))
        for finding in one.verdict:
            first, *rest = str(finding).split("\n")
            print(f"  {first}", *(f"    {line}" for line in rest), sep="\n")
    if notes := foot(explanations):
        print(f"\n{inert(notes)}")


def lines(cells: Sequence[Sequence[str]], heading: str = "") -> None:
    """A table whose first line is its header."""
    rows = Table(*cells[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for line in cells[1:]:
        rows.add_row(*map(inert, line))
    if heading:
        print(inert(heading))
    # Wide enough that no name or figure is ever cut.
    Console(markup=False, highlight=False, width=1000).print(rows)
