"""Views. Each shows in a notebook, and has `.show()`, `.write_html` and `.write_image`."""

from mechattr.viz.charts import attention, curves, grid, heatmap
from mechattr.viz.circuits import circuit, faithfulness
from mechattr.viz.citations import citations
from mechattr.viz.graphs import graph
from mechattr.viz.interactions import arcs, fits, heads
from mechattr.viz.lenses import feature, layer_choice, lens, readings
from mechattr.viz.neuron_graphs import neurons
from mechattr.viz.text import compare, tokens

__all__ = [
    "arcs",
    "attention",
    "circuit",
    "citations",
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
    "neurons",
    "readings",
    "tokens",
]
