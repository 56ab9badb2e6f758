"""How far a perturbed prediction is from the clean one: `(clean logits, logits, target id)`."""

from jaxtyping import Float
from torch import Tensor

from mechattr.support.numerics import widen


def hellinger(
    clean: Float[Tensor, "vocab"], logits: Float[Tensor, "batch vocab"], target: int
) -> Float[Tensor, "batch"]:
    """‖√P - √Q‖ / √2 over the whole vocabulary, between 0 and 1."""
    p, q = (widen(x).softmax(dim=-1).sqrt() for x in (clean, logits))
    return ((p - q).square().sum(dim=-1) / 2).sqrt()


def probability_drop(
    clean: Float[Tensor, "vocab"], logits: Float[Tensor, "batch vocab"], target: int
) -> Float[Tensor, "batch"]:
    """max(0, p(target | clean) - p(target | perturbed))."""
    p, q = (widen(x).softmax(dim=-1)[..., target] for x in (clean, logits))
    return (p - q).relu()
