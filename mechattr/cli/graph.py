"""`mechattr graph`: from a prompt to the sentences that its answer rests on."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import mechattr as ma
from mechattr.cli import arguments, outputs, prompt
from mechattr.support.errors import MechattrError

SUMMARY = "trace a model's answer through its reasoning back to the prompt"


_USUAL = arguments.Usual(
    lambda: ma.CAGE().base, lambda: [ma.RISE(), ma.MAS()], "perturbation", "rise mas"
)


def run(argv: Sequence[str]) -> None:
    parser = prompt.parser("graph", SUMMARY, "graph", _USUAL, None)
    add = parser.add_argument
    add("--by", choices=["sentences", "words", "tokens"], default="sentences", help="the nodes")
    add("--of", metavar="N|TEXT", help="the part of the output to trace (default: the last)")
    add("--mode", choices=["normalised", "clipped", "raw"], default="normalised")
    add("--top", type=int, default=5, metavar="N", help="sources and paths to print (default: 5)")
    options, methods, metrics = arguments.parse(parser, argv, _check)
    from mechattr.cli import terminal
    from mechattr.metrics.evaluate import judges_a_method
    from mechattr.support.settings import has_setting

    if any(map(judges_a_method, metrics.values())):
        raise MechattrError("Stability and cost judge a method. Use them in mechattr explain.")
    model = arguments.load_model(options)
    example = prompt.example(model, options)
    terminal.answer(model, example)
    (method,) = methods.values() or [_USUAL.method()]
    units = None if options.by == "tokens" else getattr(ma, options.by)
    graph = ma.cage(model, example, method, units=units, mode=options.mode)
    of = int(options.of) if (options.of or "").removeprefix("-").isdecimal() else options.of
    _write(graph, of, options.out)
    terminal.graph(graph, of, options.top)
    total = graph.attribution()
    alike: dict[str, Any] = {"pool": False} if of is None else {"pool": False, "of": of}
    scorers = [
        dataclasses.replace(metric, **alike) if has_setting(metric, "pool") else metric
        for metric in metrics.values()
    ]
    if scorers:
        credits = [total, graph.attribution("row"), total.shuffled(options.seed or 0)]
        terminal.table(ma.evaluate(model, credits, scorers))
    for path in options.out:
        outputs.say_written(path)


def _check(options: argparse.Namespace) -> None:
    prompt.check(options)
    if len(options.method or ()) > 1 or options.top < 1:
        raise MechattrError("A graph takes one method, and a --top of at least 1.")


def _write(graph: Any, of: Any, paths: Sequence[Any]) -> None:
    """Before the scoring, so that an error or an interruption there loses nothing."""
    for path in sorted(paths, key=lambda path: path.suffix.lower() == ".html"):
        if path.suffix.lower() == ".html":
            ma.viz.graph(graph, of=of).write_html(path)
        else:
            graph.save(path)
