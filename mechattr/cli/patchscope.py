"""`mechattr patchscope`: what a word's state reads as, layer by layer."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import mechattr as ma
from mechattr.cli import arguments, outputs
from mechattr.support.errors import MechattrError

SUMMARY = "read a word's hidden state at each layer, plainly and with BALOR"


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr patchscope", description=SUMMARY)
    add = parser.add_argument
    add("input", nargs="?", metavar="SOURCE", help="the text that the state is taken from")
    add("--word", help="whose last token is read (default: the source's last token)")
    add(
        "--prompt",
        help='with {x} for the state, as in "The color of {x} is" (default: describe it)',
    )
    add("--answers", nargs="+", metavar="TEXT", help="two or more, whose probabilities are shown")
    add("--layers", "--layer", type=int, nargs="+", metavar="N", help="default: all")
    about = "or `same`, for the layer that is read (default: all)"
    add("--into-layer", type=_layer, metavar="N", help=about)
    add("--alpha", type=float, default=1.0, help="BALOR's push from the prior (default: 1)")
    add("--mode", choices=["shared", "divided"], default="shared", help="BALOR's mode")
    add(
        "--bare",
        metavar="TEXT",
        help="the source without its context, to patch BALOR's contrast from (our variant)",
    )
    add("--out", action="append", default=[], type=Path, metavar="FILE", help="a .html page")
    arguments.add_model(parser)
    arguments.add_answer(parser, None, "that of the prompt's ma.Scope")
    options = parser.parse_args(argv)
    if not options.input:
        raise MechattrError('The source is empty or missing. Try: mechattr patchscope "Paris"')
    if options.prompt is not None and "{x}" not in options.prompt:
        raise MechattrError("--prompt has no placeholder. Put {x} where the state goes.")
    outputs.check(options.out, {".html": "page"})
    from mechattr.cli import terminal

    plain = ma.Decoding(temperature=options.temperature, seed=options.seed or 0)
    balor = ma.BALOR(options.alpha, options.mode, **dataclasses.asdict(plain))
    if options.bare is not None:
        balor = dataclasses.replace(balor, contrast="patched")
    scope = ma.Scope(options.prompt) if options.prompt else ma.Scope.entity_description()
    if options.chat:
        scope = dataclasses.replace(scope, prompt=[{"role": "user", "content": str(scope.prompt)}])
    sweep = functools.partial(
        ma.patchscope_sweep,
        arguments.load_model(options),
        options.input,
        options.word,
        scope,
        layers=options.layers,
        into_layers=options.into_layer,
        max_tokens=options.max_tokens,
        answers=options.answers,
    )
    patched, contrasted = sweep(decode=plain), sweep(decode=balor, plain=options.bare)
    terminal.readings(patched, contrasted)
    for path in options.out:
        (ma.viz.readings(patched) + ma.viz.readings(contrasted)).write_html(path)
        outputs.say_written(path)


def _layer(text: str) -> int | str:
    return text if text == "same" else int(text)
