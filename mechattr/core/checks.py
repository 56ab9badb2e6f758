"""What every method and metric asks before it starts."""

from typing import Any

from mechattr.core.errors import MechattrError


def require_model(model: Any) -> None:
    if not hasattr(model, "engine"):
        raise MechattrError(
            f"Expected an ma.Model first, not a {type(model).__name__}. Wrap a TransformerLens "
            "model with ma.Model(hooked)."
        )


def check(model: Any, example: Any) -> None:
    """Raise unless `model` is ours and, with its hooks, can explain `example`."""
    require_model(model)
    model.engine.check(example)
