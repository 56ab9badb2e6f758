"""Attention patterns, head beside head."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.site import Site, Sites, as_sites
from mechattr.core.subject import Subject
from mechattr.core.units import characters
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.text import prompts
from mechattr.viz.caption import Caption, facts
from mechattr.viz.colours import POSITIVE
from mechattr.viz.page import View
from mechattr.viz.plots import labelled_axis, literal
from mechattr.viz.readable import one_line, quoted

MOST_CELLS = 2**20
_ACROSS = 3


def attention(model: Model, example: Example | str, heads: Sites) -> View:
    """A panel for each head: how much each token (a row) attends to each token (a column).

    `heads` are sites that have heads, such as `ma.Site("z", 9, [6, 9])` or `grid.top(3)`. Only
    the positions that a site names are shown as rows. Patterns are taken under the model's edits.
    """
    require_model(model)
    if not isinstance(example, Example):
        example = prompts.encode(model.processor, example)
    chosen = _heads(model, heads)
    units = characters(example)
    # A character of several tokens is a query at its last one, where all of it has been seen.
    lasts = torch.tensor(units.cuts[1:]) - 1
    fed = model.processor.input_length(example)
    queries = [
        lasts[torch.isin(lasts, site.position_indices(example)) & (lasts < fed)] for site in chosen
    ]
    _require_few(sum(map(len, queries)) * len(units))
    layers = sorted({layer for site in chosen for layer in site.layers or ()})
    patterns = dict(zip(layers, model.read(example, Site("pattern", layers)), strict=True))
    across = min(len(chosen), _ACROSS if len(units) <= 24 else 1)
    down, longest = math.ceil(len(chosen) / across), max(map(len, queries))
    height = 130 + 14 * min(longest, 60)
    figure = make_subplots(
        down,
        across,
        subplot_titles=[f"head {_name(site)}" for site in chosen],
        vertical_spacing=110 / (height * down),
        horizontal_spacing=0.09,
    )
    labels = [literal(one_line(label)) for label in units.labels]
    findings = []
    for index, (site, own) in enumerate(zip(chosen, queries, strict=True)):
        assert site.layers
        by_token = site.take(patterns[site.layers[0]].transpose(0, 1)[None], own)[0, :, 0].float()
        weights = by_token.new_zeros(len(own), len(units)).index_add(
            1, units.owners[:fed], by_token
        )
        rows = units.owners[own].tolist()
        if model.is_causal:
            weights[torch.arange(len(units)) > units.owners[own][:, None]] = torch.nan
        if rows:
            last = max(0, int((own < example.n_prompt).sum()) - 1)  # It predicts the answer.
            findings.append(_finding(site, weights[last], units.labels[rows[last]], units.labels))
        cells = go.Heatmap(
            z=weights.numpy(),
            text=[[f"{labels[row]} → {key}" for key in labels] for row in rows],
            hovertemplate="%{text}<br>%{z:.3f}<extra></extra>",
            hoverongaps=False,
            coloraxis="coloraxis",
        )
        place = {"row": index // across + 1, "col": index % across + 1}
        figure.add_trace(cells, **place)
        figure.update_xaxes(labelled_axis("", units.labels), tickangle=-60, **place)
        row_labels = [units.labels[row] for row in rows]
        figure.update_yaxes(labelled_axis("", row_labels), autorange="reversed", **place)
    scale = [(0, "white"), (1, f"rgb{POSITIVE}")]
    figure.update_layout(
        template="plotly_white",
        margin={"t": 40, "l": 50, "r": 10},
        meta={"least_width": across * (170 + 11 * min(len(units), 60))},
        coloraxis={"cmin": 0, "cmax": 1, "colorscale": scale, "colorbar": {"thickness": 14}},
        plot_bgcolor="#e4e4e4",
        font={"size": 11},
        height=70 + height * down,
    )
    caption = Caption(
        "Where do these heads look?",
        facts(Subject(model.origin(), example.without_target())),
        "Each row shows how one token divides its attention over the columns, from white (none) "
        "to orange (all). 9.6 is head 6 of layer 9. Grey is what a token cannot see.",
        " ".join(findings[:_ACROSS]),
    )
    return View.of(caption, figures=(figure,))


def _finding(site: Site, weights: Float[Tensor, "key"], query: str, keys: Sequence[str]) -> str:
    weight, key = weights.nan_to_num(0).max(dim=0)
    return (
        f"From {quoted(query)}, head {_name(site)} attends most to {quoted(keys[int(key)])} "
        f"({weight:.2f})."
    )


def _heads(model: Model, heads: Sites) -> list[Site]:
    layout, found = model.layout, []
    for site in as_sites(heads):
        site.require_block()
        if not site.has_heads or (site.kind in ("k", "v") and layout.n_kv_heads != layout.n_heads):
            raise MechattrError(f"{site} names no query heads. Give ma.Site('z', layers, heads).")
        for layer in site.names(layout):
            found += [Site("pattern", layer, h, site.positions) for h in site.head_indices(layout)]
    return found


def _name(site: Site) -> str:
    return ".".join(str(indices[0]) for indices in (site.layers, site.heads) if indices)


def _require_few(cells: int) -> None:
    if cells > MOST_CELLS:
        raise MechattrError(
            f"These patterns have {cells} cells, and a page holds {MOST_CELLS}. Choose fewer "
            "heads, or only some queries, as in ma.Site('z', 9, 9, positions=-1)."
        )
