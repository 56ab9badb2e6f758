"""`mechattr interactions`: from a text to the words that matter together."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments, catalog, outputs, prompt
from mechattr.support.errors import MechattrError

SUMMARY = "find the words that change a model's answer together"


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr interactions", description=SUMMARY)
    add = parser.add_argument
    add("input", nargs="?", metavar="PROMPT", help="the text that the model is given")
    add("--by", choices=["words", "sentences", "tokens"], default="words", help="the players")
    add("--budget", type=int, metavar="N", help="masks to run (default: 8 n log2 n)")
    add("--baseline", metavar="NAME", help="for an absent word: mask, unk, mean, delete, ...")
    add("--order", type=int, default=2, metavar="N", help="players in a set (default: 2)")
    add("--top", type=int, default=8, metavar="N", help="sets to show (default: 8)")
    add("--samples", type=Path, metavar="FILE", help="a .json of masks to reuse and extend")
    arguments.add_model(parser)
    arguments.add_readout(parser)
    arguments.add_answer(parser, 1, "the next token, as in model.example")
    prompt.add_target(parser, "a .html page")
    parser.set_defaults(command="interactions", gold=[], kinds={".html": "page"})
    options = parser.parse_args(argv)
    _check(options)
    from mechattr.cli import terminal

    fit = ma.ProxySPEX(budget=options.budget, seed=options.seed or 0)
    model = arguments.load_model(options)
    example = prompt.example(model, options)
    terminal.answer(model, example)
    units = None if options.by == "tokens" else getattr(ma, options.by)
    given = {"baseline": catalog.value(options.baseline)} if options.baseline else {}
    game = ma.token_game(model, example, units, **given)
    spectrum = fit(game if options.samples is None else _kept(game, fit, options.samples))
    terminal.interactions(spectrum, options.order, options.top)
    for path in options.out:
        ma.viz.arcs(spectrum, k=options.top, order=options.order).write_html(path)
        outputs.say_written(path)


def _check(options: argparse.Namespace) -> None:
    prompt.check(options)
    outputs.check([options.samples] if options.samples else [], {".json": "samples"})
    if options.order < 2 or options.top < 1:
        raise MechattrError("--order must be at least 2, and --top at least 1.")


def _kept(game: Any, fit: Any, path: Path) -> Any:
    """Saved before the fit, so that an error there loses nothing."""
    if path.exists():
        samples = ma.Samples.load(path).extend(game, fit.budget or 1)
    else:
        samples = ma.Samples.draw(game, fit.budget, seed=fit.seed)
    samples.save(path)
    return samples
