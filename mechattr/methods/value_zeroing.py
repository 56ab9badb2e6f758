"""Value Zeroing (Mohebbi et al., arXiv 2301.12971)."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution, method, on_all_positions
from mechattr.core.backend import Hook
from mechattr.core.batches import record
from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.site import Site, hook_name
from mechattr.support.numerics import widen
from mechattr.support.settings import Settings


@dataclass(frozen=True)
class ValueZeroing(Settings):
    """How far each block's output turns when one token's value is zeroed, averaged over blocks.

    C_l[i, j] = 1 - cosine of block l's outputs at i, on its clean input, with and without v_j.
    Entries below 1e-5 become 0 and rows are scaled to sum 1. `rollout=True` takes the row read of
    C_L ... C_1 instead of the mean. It does not depend on the target.
    """

    rollout: bool = False

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        length = len(model.engine.window(example))
        mixing = _mixing(
            model, example, torch.arange(length) if self.rollout else example.read_positions
        )
        mixing = mixing.where(mixing >= 1e-5, 0)
        mixing = torch.nn.functional.normalize(mixing, p=1, dim=-1)
        scores = mixing.mean(dim=0)
        if self.rollout:
            scores = mixing[-1, example.read_positions]
            for earlier in mixing.flip(0)[1:]:
                scores = scores @ earlier
        return Attribution(example, on_all_positions(example, scores) * example.visible)


def _mixing(model: Model, example: Example, queries: Tensor) -> Float[Tensor, "layer query key"]:
    """One pass per key serves all blocks, each of which is handed its clean input again.

    With the pattern unchanged, zeroing v_j takes A[i, j] v_j from z_i. Doing that at z leaves the
    keys and values alone, so the positions before j and the first query are a cached prefix.
    """
    engine = model.engine
    tokens, layers = engine.window(example), range(model.hooked.cfg.n_layers)
    clean = record(engine, [example], tokens[None], [Site("v"), Site("resid_post")])
    turns: list[Tensor] = []

    def block(layer: int, keys: slice, fed: slice) -> list[Hook]:
        weights, output = [], clean[hook_name("resid_post", layer)][:, fed]
        rows = torch.arange(keys.stop - keys.start)

        def hold(pattern: Tensor) -> None:
            weights.append(pattern[rows, :, :, keys.start + rows].transpose(1, 2)[..., None])

        def zero(z: Tensor) -> Tensor:
            v = clean[hook_name("v", layer)][0, keys, None]
            return z - (weights.pop() * v.repeat_interleave(z.shape[2] // v.shape[2], dim=2)).to(z)

        def measure(x: Tensor) -> Tensor:
            a, b = (
                torch.nn.functional.normalize(widen(y[:, (queries - fed.start).relu()]), dim=-1)
                for y in (x, output)
            )
            turn = (a - b).square().sum(dim=-1) / 2  # 1 - cosine, without the cancellation.
            turns.append(turn * (queries >= fed.start).to(turn))
            return output.expand_as(x).clone()

        return [
            Hook(hook_name("pattern", layer), hold),
            Hook(hook_name("z", layer), zero, first=True),
            Hook(hook_name("resid_post", layer), measure),
        ]

    def vary(keys: slice, fed: slice) -> list[Hook]:
        turns.clear()
        return [hook for layer in layers for hook in block(layer, keys, fed)]

    def collect(*_: object) -> Tensor:
        return torch.stack([turn.to(turns[0].device) for turn in turns], dim=1)

    starts = torch.arange(len(tokens)).clamp(min=int(queries[0]))
    found = engine.sweep(example, len(tokens), vary, collect, start=starts, unembed=False)
    return found.permute(1, 2, 0)
