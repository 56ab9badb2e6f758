"""Show Rate, and the controls that tell reading a state from pushing away from the prior."""

from dataclasses import dataclass, field
from typing import Any, get_args

import pandas as pd

from mechattr.bias.sources import Context, layer_pair, patches_from
from mechattr.bias.task import Nouns, Task
from mechattr.lenses.decoding import Decoding
from mechattr.lenses.reader import Reader
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.intervals import interval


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
    into_layer: int | None = None,
    decode: Decoding | None = None,
    context: Context = "contextual",
    into: Model | None = None,
    max_tokens: int = 10,
) -> ShowRate:
    """Read each noun's state at `layer`, on `into` if only the reading is to be edited.

    The source states the "contextual" attribute, the "usual" one, or "none". With "another noun",
    the state is that of the next noun, with no attribute, and BALOR still contrasts with this one.
    The state goes in after block `into_layer`, by default `layer`.
    """
    listed, pair = task.checked(nouns), layer_pair(model, into or model, layer, into_layer)
    if context not in get_args(Context):
        raise unknown("context", context, get_args(Context))
    if context == "another noun" and len(listed) < 2:
        raise MechattrError("The state of another noun needs two nouns or more.")
    reader = Reader(into or model, task.target, decode, max_tokens)
    patches = patches_from(model, reader, task, listed, [context], [pair])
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
