"""From a method to a graph, and CAGE as a method of its own."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.units import Grouping, group, output_units, sentences
from mechattr.games.method import Players
from mechattr.graphs.graph import Credit, Graph, Mode, check_graph
from mechattr.methods.base import Method, attribute_one
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.span_ablation import Perturbation
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Settings, describe, has_setting, spelled_out, with_settings

_DEFAULT = Perturbation()


def cage(
    model: Model,
    example: Example,
    method: Method = _DEFAULT,
    *,
    units: Grouping = sentences,
    mode: Mode = "normalised",
) -> Graph:
    """Trace each part of the output through the earlier ones to the prompt (arXiv 2512.15663).

    Nodes are `units`: sentences, `ma.words`, named spans, or None for tokens. A method whose own
    units are sentences, such as `Perturbation()`, takes the graph's.
    """
    check(model, example)
    nodes = group(example, units)
    check_graph(example, nodes, mode)
    rows = output_units(example, nodes)
    if has_setting(type(method), "units") and getattr(method, "units", None) is sentences:
        method = with_settings(method, units=units)
    if isinstance(method, GradientMethod) and method.is_linear:
        scores = method.summed(model, example, rows)
    else:
        scores = attribute_one(method, model, example)
    if not scores.example.tokens.equal(example.tokens):
        raise MechattrError(f"{scores.method} returned scores for another example.")
    graph = Graph(scores.pooled(nodes, rows), mode)
    for doubt in graph.doubts():
        warn(f"The graph of {graph.method}: {doubt}.")
    return graph


@dataclass(frozen=True)
class CAGE(Settings):
    """The credit of `ma.cage` as an attribution, to rank in a run beside other methods.

    `credit="row"` is the paper's baseline, with the direct edges alone.
    """

    base: Callable[..., Any] = _DEFAULT
    _: dataclasses.KW_ONLY
    units: Players = sentences
    mode: Mode = "normalised"
    credit: Credit = "total"

    def __call__(self, model: Model, example: Example) -> Attribution:
        graph = cage(model, example, self.base, units=self.units, mode=self.mode)
        result = graph.attribution(self.credit)
        result.method, result.settings = describe(self), spelled_out(self)
        return result
