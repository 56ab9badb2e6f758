"""Attribution graphs (Walker and Ewetz, arXiv 2512.15663).

A method's scores are pooled into a `Graph` of sentences. The credit for an answer then flows along
its paths, through the reasoning to the prompt.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.results import CUT_OFF, Attribution, Drawn, Rows, chosen_rows
from mechattr.core.units import Grouping, Units, group, output_units, sentences
from mechattr.methods.base import Method, attribute_one
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.perturbation import Players
from mechattr.methods.sentences import Perturbation
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown, warn
from mechattr.support.files import PathLike
from mechattr.support.settings import Settings, describe, has_setting, spelled_out, with_settings

_DEFAULT = GradELLM.cage()


Mode = Literal["normalised", "clipped", "raw"]
Credit = Literal["total", "row", "all-rows"]
_FORMAT, _VERSION = "mechattr.graph", 3
_MOST_DISCARDED = 0.9
NO_PATHS = (
    "the answer is the first node of the output, so its total is its direct credit",
    "no credit goes through the output, so totals are the direct credit",
)


class Path(NamedTuple):
    nodes: tuple[int, ...]
    """From a prompt node onwards, as indices into the graph's labels."""
    weight: float


class Graph(Drawn):
    """Nodes are the attribution's units: `n_prompt` of the user's text, then those of the output.

    Row g of each matrix is node `n_prompt + g`, and all are float64.

    - `raw` [output, node]: the method's scores on earlier nodes.
    - `direct` [output, node]: those clipped at 0 and scaled to sum 1, unless `mode` says less.
    - `total` [output, prompt]: the sum over all paths of the product of their edges.
    - `flow` [output, output]: the same sum, over the paths from an earlier output node.
    """

    _view = "graph"

    def __init__(self, attribution: Attribution, mode: Mode = "normalised") -> None:
        if not isinstance(attribution, Attribution):
            raise MechattrError(
                f"A graph is made from an Attribution, not a {type(attribution).__name__}. To run "
                "a method, use ma.cage(model, example, method)."
            )
        example, units = attribution.example, attribution.columns
        check_graph(example, units, mode)
        self.example, self.method, self.mode = example, attribution.method, mode
        self.base = attribution.pooled(units, attribution.rows_of(units))
        is_output = torch.tensor(units.cuts[:-1]) >= example.n_prompt
        self.nodes = (units.any(example.user_text) | is_output).nonzero()[:, 0]
        self.labels = [units.labels[node] for node in self.nodes]
        self.n_prompt = n = len(self.nodes) - len(self.base.rows)
        self.raw = self.base.scores.double()[:, self.nodes].tril(n - 1)
        self.direct = self.raw if mode == "raw" else self.raw.relu()
        if mode == "normalised":
            self.direct = torch.nn.functional.normalize(self.direct, p=1, eps=1e-300)
        through = torch.eye(len(self.raw), dtype=torch.float64) - self.direct[:, n:]
        solved = torch.linalg.solve_triangular(through, self.direct, upper=False)
        if not solved.isfinite().all():
            raise MechattrError("Unscaled weights overflow along the paths. Use mode='normalised'.")
        self.total, self.flow = solved[:, :n], solved[:, n:]
        self.flags = (*attribution.flags, *self.doubts())

    def __repr__(self) -> str:
        return f"Graph({self.method}, {self.n_prompt} prompt and {len(self.raw)} output nodes)"

    @property
    def answer(self) -> int:
        """The row of the last output node that holds a word or a number."""
        return chosen_rows(self.base, None)[0]

    @property
    def lost(self) -> Float[Tensor, "output"]:
        """1 - `total.sum(1)`: what ends at a node with no positive score, short of the prompt."""
        return 1 - self.total.sum(dim=1)

    def frame(self) -> pd.DataFrame:
        """A line for each node of the output and each earlier `source`, with three weights."""
        rows, sources = torch.ones_like(self.raw).tril(self.n_prompt - 1).nonzero().T
        nodes, total = self.n_prompt + rows, torch.cat([self.total, self.flow], dim=1)
        columns: dict[str, Any] = {}
        for name, own in {"node": nodes.tolist(), "source": sources.tolist()}.items():
            columns[name] = [node_name(node, self.n_prompt) for node in own]
            columns[f"{name}_text"] = [self.labels[node] for node in own]
        weights = {"raw": self.raw, "direct": self.direct, "total": total}
        return pd.DataFrame(columns | {k: x[rows, sources].numpy() for k, x in weights.items()})

    def with_mode(self, mode: Mode) -> "Graph":
        """The paper's ablations, with no new pass: "clipped" does not scale, nor "raw" clip."""
        return Graph(self.base, mode)

    def sources(self, of: Rows = None, credit: Credit = "total") -> Float[Tensor, "prompt"]:
        """Each prompt node's credit for the rows `of`: by default the answer.

        The paper's baselines are "row", the direct edges alone, and "all-rows", their sum over the
        whole output.
        """
        rows = chosen_rows(self.base, of)
        return self._credit(credit)[rows[:1] if credit == "all-rows" else rows].sum(dim=0)

    def paths(self, to: Rows = None, k: int = 5) -> list[Path]:
        """Up to `k` paths from the prompt to the rows `to`, the largest absolute weight first."""
        if k < 1:
            raise MechattrError(f"k must be at least 1, not {k}.")
        return strongest_paths(self.direct, chosen_rows(self.base, to), k)

    def attribution(self, credit: Credit = "total") -> Attribution:
        """Every row's credit on the prompt, for metrics and views."""
        scores = torch.zeros_like(self.base.scores, dtype=torch.float64)
        scores[:, self.nodes[: self.n_prompt]] = self._credit(credit)
        changed = [f", {x}" for x in (self.mode, credit) if x not in ("normalised", "total")]
        name = f"CAGE({self.method}{''.join(changed)})"
        changes: dict[str, Any] = {"scores": scores, "method": name, "flags": self.flags}
        return Attribution(**vars(self.base) | changes)

    def to_networkx(self) -> Any:
        """A DiGraph whose edges run from a source to what rests on it, with their `weight`."""
        import networkx

        graph = networkx.DiGraph(method=self.method, mode=self.mode)
        for node, label in enumerate(self.labels):
            graph.add_node(node, label=label, kind="prompt" if node < self.n_prompt else "output")
        graph.add_weighted_edges_from(
            (source, self.n_prompt + row, float(self.direct[row, source]))
            for row, source in self.direct.nonzero().tolist()
        )
        return graph

    def save(self, path: PathLike) -> None:
        """Write versioned JSON, which loads without the model."""
        base = storage.content(vars(self.base))
        storage.save(
            path, {"format": _FORMAT, "version": _VERSION, "mode": self.mode, "base": base}
        )

    @classmethod
    def load(cls, path: PathLike) -> "Graph":
        def build(data: Any) -> "Graph":
            return cls(storage.from_content(data.get("base"), Attribution), data.get("mode"))

        return storage.load(path, _FORMAT, _VERSION, build)

    def doubts(self) -> list[str]:
        found = {
            "the prompt is a single node, which gets all the credit": self.n_prompt == 1,
            NO_PATHS[0]: self.answer == 0,
            NO_PATHS[1]: self.answer > 0 and not self.flow.any(),
            CUT_OFF: self.example.cut_off,
        }
        return [*self._discarded(), *(doubt for doubt, applies in found.items() if applies)]

    def _discarded(self) -> list[str]:
        """What to say of the rows of which clipping leaves nothing, or only a sliver."""
        if self.mode == "raw":
            return []
        kept, whole = self.raw.relu().sum(dim=1), self.raw.abs().sum(dim=1)
        dead = (kept == 0).nonzero()[:, 0].tolist()
        slivers = ((kept > 0) & (kept < (1 - _MOST_DISCARDED) * whole)).nonzero()[:, 0].tolist()
        remedy = "try another method or baseline, or keep the signs with mode='raw'"
        if self.example.readout == "logit" and not self.example.has_foil:
            remedy = "explain readout='log_odds' or a foil, and not the plain logit"
        doubts = []
        if dead:
            doubts.append(
                f"rows {dead} have no positive score, so they were discarded and what rests on "
                f"them is lost; {remedy}"
            )
        if slivers:
            doubts.append(
                f"clipping discarded over {_MOST_DISCARDED:.0%} of the score of rows {slivers}, so "
                f"what is left of them is noise; {remedy}"
            )
        return doubts

    def _credit(self, credit: Credit) -> Float[Tensor, "output prompt"]:
        direct = self.direct[:, : self.n_prompt]
        kinds = {"total": self.total, "row": direct, "all-rows": direct.sum(0).expand_as(direct)}
        if credit not in kinds:
            raise unknown("credit", credit, kinds)
        return kinds[credit]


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
    units are sentences, such as `Perturbation()`, takes the graph's. The default,
    `GradELLM.cage()`, takes one pass. For an encoder-decoder, or with "kl" or a site as the
    readout, `Perturbation()` takes its place.
    """
    check(model, example)
    check_graph(example, group(example, units), mode)
    if method == _DEFAULT and (
        model.has_encoder or example.readout == "kl" or example.readout_site
    ):
        method = Perturbation()  # Grad-ELLM would see no earlier output, or no slope.
    graph = Graph(attribute_by(units, method, model, example), mode)
    for doubt in graph.doubts():
        warn(f"The graph of {graph.method.partition('(')[0]}: {doubt}.")
    return graph


def attribute_by(units: Grouping, method: Method, model: Model, example: Example) -> Attribution:
    """Pooled into `units` on both axes, in as few passes as the method allows."""
    nodes = group(example, units)
    rows = output_units(example, nodes)
    for name in ("units", "clip_by"):
        if has_setting(type(method), name) and getattr(method, name, None) is sentences:
            method = with_settings(method, **{name: units})
    if isinstance(method, GradientMethod) and method.is_linear:
        scores = method.summed(model, example, rows)
    else:
        scores = attribute_one(method, model, example)
    if not scores.example.tokens.equal(example.tokens):
        raise MechattrError(f"{scores.method} returned scores for another example.")
    return scores.pooled(nodes, rows)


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


def node_name(node: int, n_prompt: int) -> str:
    """p0, p1, ... in the prompt, then g0, g1, ... for the rows of a graph."""
    return f"p{node}" if node < n_prompt else f"g{node - n_prompt}"


def check_graph(example: Example, units: Units, mode: str) -> None:
    if mode not in get_args(Mode):
        raise unknown("mode", mode, get_args(Mode))
    if example.is_classification:
        raise MechattrError(
            "A classifier writes no reasoning to trace. Pool a method's scores instead, as in "
            "attribution.by(ma.sentences)."
        )
    if not example.output.strip():
        raise MechattrError(
            "The output is empty, so there is nothing to trace. Generate more tokens, send the "
            "prompt as a chat, or supply a target."
        )
    if example.n_prompt not in units.cuts:
        raise MechattrError("A span runs from the prompt into the output. Split it there.")


def strongest_paths(
    direct: Float[Tensor, "output node"], rows: Sequence[int], k: int
) -> list[Path]:
    """Each of a node's k strongest paths extends one of the k strongest to an earlier node."""
    n_prompt = direct.shape[1] - len(direct)
    paths = [[Path((node,), 1.0)] for node in range(n_prompt)]
    every = [path for found in paths for path in found]
    weights, ends = direct.new_ones(n_prompt), torch.arange(n_prompt)
    for node, edges in enumerate(direct[: max(rows) + 1], n_prompt):
        longer = weights * edges[ends]
        best = longer.abs().argsort(descending=True, stable=True)[:k]
        best = best[longer[best] != 0]
        paths.append([Path((*every[at].nodes, node), float(longer[at])) for at in best])
        every += paths[-1]
        weights = torch.cat([weights, longer[best]])
        ends = torch.cat([ends, torch.full_like(best, node)])
    found = (path for row in rows for path in paths[n_prompt + row])
    return sorted(found, key=lambda path: -abs(path.weight))[:k]
