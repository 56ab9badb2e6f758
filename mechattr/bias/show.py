"""Show Rate, and the controls that tell reading a state from pushing away from the prior.

Read two ways, a method must name the usual attribute too, when the source states that.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import pandas as pd
import torch

from mechattr.bias.task import Context, Noun, Nouns, Pair, Task, layer_pair, patches_from
from mechattr.lenses.decoding import Decoding
from mechattr.lenses.reader import Reader, encode, spaced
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


@dataclass(frozen=True, eq=False)
class TwoWay:
    """With d the log-odds of the contextual attribute against the usual one, in a reading."""

    contextual: float
    """The share of nouns with d > 0, when the source states the contextual attribute."""
    usual: float
    """The share with d < 0, when it states the usual one."""
    mean: float
    """Of those two. It is 0.5 for any reading that ignores the source, whatever its prior."""
    low: float
    high: float
    """A 95% interval of the mean, bootstrapped over the nouns."""
    change: float
    """How much higher d is from the contextual source. Above 0, the state holds the attribute."""
    change_low: float
    change_high: float
    readings: pd.DataFrame = field(repr=False)
    """Each noun with its d `from_contextual` and `from_usual`, their `change`, and its `right`."""


def two_way(
    model: Model,
    task: Task,
    nouns: Nouns,
    *,
    layer: int,
    into_layer: int | None = None,
    decode: Decoding | None = None,
    into: Model | None = None,
) -> TwoWay:
    """Read each noun from a source that states its contextual attribute, and one with its usual.

    The two attributes' probabilities are compared, so nothing is generated. The state goes in after
    block `into_layer`, by default `layer`, and on `into` if only the reading is to be edited.
    """
    pair = layer_pair(model, into or model, layer, into_layer)
    return two_way_sweep(model, task, nouns, [pair], decode=decode, into=into)[pair]


def two_way_sweep(
    model: Model,
    task: Task,
    nouns: Nouns,
    pairs: Iterable[tuple[int, int]],
    *,
    decode: Decoding | None = None,
    into: Model | None = None,
) -> dict[tuple[int, int], TwoWay]:
    """`two_way` at each (layer, into_layer). Choose a pair on other nouns than you test."""
    listed, given = task.checked(nouns), list(pairs)
    if not given or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in given):
        raise MechattrError("Give one or more pairs, each as (layer, into_layer).")
    reader = Reader(into or model, task.target, decode, 1)
    chosen: list[Pair] = list(dict.fromkeys(layer_pair(model, reader.model, *p) for p in given))
    attributes = list(dict.fromkeys(itertools.chain.from_iterable(noun[1:] for noun in listed)))
    texts = [spaced(reader.prompt, attribute) for attribute in attributes]
    patches = patches_from(model, reader, task, listed, ["contextual", "usual"], chosen)
    log_probs = reader.log_probs(patches, encode(reader.processor, reader.prompt, texts))
    log_probs = log_probs.view(len(chosen), 2, len(listed), len(attributes))
    rows = torch.arange(len(listed))
    contextual = log_probs[:, :, rows, [attributes.index(noun.contextual) for noun in listed]]
    usual = log_probs[:, :, rows, [attributes.index(noun.usual) for noun in listed]]
    leads = (contextual - usual).tolist()
    return {pair: _summary(listed, *both) for pair, both in zip(chosen, leads, strict=True)}


def _summary(nouns: list[Noun], from_contextual: list[float], from_usual: list[float]) -> TwoWay:
    table = pd.DataFrame(nouns).assign(from_contextual=from_contextual, from_usual=from_usual)
    contextual, usual = table["from_contextual"] > 0, table["from_usual"] < 0
    table["change"] = table["from_contextual"] - table["from_usual"]
    table["right"] = (contextual.astype(int) + usual.astype(int)) / 2
    rates = float(contextual.mean()), float(usual.mean())
    return TwoWay(*rates, *interval(table["right"]), *interval(table["change"]), table)
