"""Show Rate, and the controls that tell reading a state from pushing away from the prior."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pandas as pd

from mechattr.bias.task import Nouns, Task, last_states
from mechattr.lenses.decoding import Decoding
from mechattr.lenses.mapping import mapped
from mechattr.lenses.reader import Patch, Reader
from mechattr.lenses.states import layers_of
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.intervals import interval

Context = Literal["contextual", "usual", "none", "another noun"]


@dataclass(frozen=True, eq=False)
class ShowRate:
    rate: float
    """The share of readings whose first attribute is the contextual one."""
    low: float
    high: float
    """A 95% interval, bootstrapped over the nouns."""
    usual: float
    neither: float
    readings: pd.DataFrame = field(repr=False)
    """Each noun with its `text`, the attribute `named` in it, and whether that is a `hit`."""


def show_rate(
    model: Model,
    task: Task,
    nouns: Nouns,
    *,
    layer: int,
    decode: Decoding | None = None,
    context: Context = "contextual",
    into: Model | None = None,
    max_tokens: int = 10,
) -> ShowRate:
    """Read each noun's state at `layer`, on `into` if only the reading is to be edited.

    The source states the "contextual" attribute, the "usual" one, or "none". With "another noun",
    the state is that of the next noun, with no attribute, and BALOR still contrasts with this one.
    """
    listed, (layer,) = task.checked(nouns), layers_of(model, [layer])
    if context not in get_args(Context):
        raise unknown("context", context, get_args(Context))
    reader, shift = (
        Reader(into or model, task.target, decode, max_tokens),
        context == "another noun",
    )
    if shift and len(listed) < 2:
        raise MechattrError("The state of another noun needs two nouns or more.")
    sources = [task.context(noun.noun, getattr(noun, context, None)) for noun in listed]
    states = last_states(model, sources, [layer]).roll(-shift, dims=0)
    patches = [
        Patch(layer, mapped(None, state, layer, layer, into or model), noun.noun)
        for state, noun in zip(states, listed, strict=True)
    ]
    table = pd.DataFrame(listed).assign(text=[one.output for one in reader.read(patches)])
    table["named"] = table["text"].map(task.named)
    table["hit"], usual = (table["named"] == table[column] for column in ("contextual", "usual"))
    rates = float(usual.mean()), float((~usual & ~table["hit"]).mean())
    return ShowRate(*interval(table["hit"]), *rates, table)


@dataclass(frozen=True, eq=False)
class Controls:
    net: float
    """Show Rate less the rate with no attribute in the source: what was really read."""
    low: float
    high: float
    by_context: dict[str, ShowRate]


def controls(model: Model, task: Task, nouns: Nouns, **settings: Any) -> Controls:
    """`show_rate` in every context. If the source states the usual attribute, that should stay."""
    listed = task.checked(nouns)
    found = {c: show_rate(model, task, listed, context=c, **settings) for c in get_args(Context)}
    shown, anyway = (found[c].readings["hit"].astype(int) for c in ("contextual", "none"))
    return Controls(*interval(shown - anyway), found)
