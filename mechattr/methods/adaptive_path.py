"""Placing the steps of Integrated Gradients where the model changes fastest.

A language model can jump along the path. With rotary embeddings, a run of equal embeddings is a run
of first positions, so each is an attention sink, and each stops being one abruptly. Steps at fixed
places land on such a jump or miss it, and more of them hardly help.

The path is cut into panels, each with Simpson's rule. A panel's scores must add up to the rise of
the readout across it, so its error is known exactly, and the panels with large errors are halved.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.methods.gradient import LARGE_GAP, relative_gap
from mechattr.support.errors import MechattrError

_FIRST_PANELS = 8
_NARROWEST = 2**-20
"""In float32, the points of a narrower panel are hardly apart."""

Probe = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points of the path to the [node, row] readouts and [node, row, pos] slopes there."""


@dataclass(frozen=True)
class Path:
    """Panel i has the nodes 2i, 2i + 1 and 2i + 2, which rise from 0 to 1."""

    nodes: Float[Tensor, "node"]
    values: Float[Tensor, "node row"]
    slopes: Float[Tensor, "node row pos"]

    @property
    def widths(self) -> Float[Tensor, "panel"]:
        return self.nodes[::2].diff()

    @property
    def weights(self) -> Float[Tensor, "node"]:
        weights = torch.zeros_like(self.nodes)
        weights[:-1:2] += self.widths / 6
        weights[1::2] += self.widths * 4 / 6
        weights[2::2] += self.widths / 6
        return weights

    @property
    def scores(self) -> Float[Tensor, "row pos"]:
        return torch.tensordot(self.weights, self.slopes, 1)

    @property
    def rise(self) -> Float[Tensor, "row"]:
        return self.values[-1] - self.values[0]

    @property
    def gaps(self) -> Float[Tensor, "row"]:
        return relative_gap(self.scores.sum(dim=1), self.rise)

    @property
    def errors(self) -> Float[Tensor, "panel row"]:
        slope = self.slopes.sum(dim=2)
        areas = self.widths[:, None] * (slope[:-1:2] + 4 * slope[1::2] + slope[2::2]) / 6
        return (areas - self.values[::2].diff(dim=0)).abs()

    def with_nodes(self, nodes: Float[Tensor, "new"], probe: Probe) -> "Path":
        values, slopes = probe(nodes)
        joined, order = torch.cat([self.nodes, nodes]).sort()
        return Path(
            joined, torch.cat([self.values, values])[order], torch.cat([self.slopes, slopes])[order]
        )


def refined(probe: Probe, most_steps: int, rounding: float) -> Path:
    """A path whose scores add up. `rounding` is the relative precision of the readouts."""
    panels = max(1, min(_FIRST_PANELS, (most_steps - 1) // 2))
    nodes = torch.linspace(0, 1, 2 * panels + 1, dtype=torch.float64)
    path = Path(nodes, *probe(nodes))
    while len(coarse := _coarse_panels(path, rounding)[: (most_steps - len(path.nodes)) // 2]):
        starts, widths = path.nodes[2 * coarse], path.widths[coarse]
        path = path.with_nodes(torch.cat([starts + widths / 4, starts + widths * 3 / 4]), probe)
    if (gap := float(path.gaps.max())) > LARGE_GAP:
        raise MechattrError(
            f"Integrated Gradients does not add up here: after {len(path.nodes)} steps its scores "
            f"miss f(input) - f(baseline) by {gap:.0%}. Raise `max_steps`, or try another "
            "`baseline`, float32 or Occlusion. To have the scores as they are, name the `steps`."
        )
    return path


def _coarse_panels(path: Path, rounding: float) -> Tensor:
    """Those to halve, the worst first. There are none once every row is settled."""
    errors = path.errors
    # A sum can be right by luck, so errors that cancel must be small beside the scores too.
    beyond_rounding = (errors - 4 * rounding * path.values.abs().amax(dim=0)).relu()
    is_rough = beyond_rounding.sum(dim=0) > LARGE_GAP * path.scores.abs().sum(dim=1)
    unsettled = errors[:, is_rough | (path.gaps > LARGE_GAP)]
    if not unsettled.any():
        return torch.zeros(0, dtype=torch.long)
    shares = (unsettled / unsettled.amax(dim=0)).nan_to_num().amax(dim=1)
    order = shares.argsort(descending=True, stable=True)
    return order[(shares[order] > 0.1) & (path.widths[order] > _NARROWEST)]
