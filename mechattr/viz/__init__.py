"""Views. Each shows in a notebook, and has `.show()`, `.write_html` and `.write_image`."""

from mechattr.viz.circuits import circuit, faithfulness
from mechattr.viz.features import feature
from mechattr.viz.graphs import graph
from mechattr.viz.heatmaps import grid, heatmap
from mechattr.viz.interactions import arcs, fits, heads
from mechattr.viz.lenses import layer_choice, lens, readings
from mechattr.viz.patterns import attention
from mechattr.viz.scores import curves
from mechattr.viz.text import compare, tokens

__all__ = [
    "arcs",
    "attention",
    "circuit",
    "compare",
    "curves",
    "faithfulness",
    "feature",
    "fits",
    "graph",
    "grid",
    "heads",
    "heatmap",
    "layer_choice",
    "lens",
    "readings",
    "tokens",
]
