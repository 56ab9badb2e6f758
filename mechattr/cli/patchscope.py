"""`mechattr patchscope`: what a word's state reads as, layer by layer."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import mechattr as ma
from mechattr.cli import arguments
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
    add("--into-layer", type=int, metavar="N", help="default: the layer that is read")
    add("--alpha", type=float, default=1.0, help="BALOR's push from the prior (default: 1)")
    add("--mode", choices=["shared", "divided"], default="shared", help="BALOR's mode")
    add(
        "--bare",
        metavar="TEXT",
        help="the source without its context, to patch BALOR's contrast from (our variant)",
    )
    add("--out", action="append", default=[], type=Path, metavar="FILE", help="a .html page")
    arguments.add_model(parser)
    arguments.add_answer(parser, 8, readout="")
    options = parser.parse_args(argv)
    if not options.input:
        raise MechattrError('The source is empty or missing. Try: mechattr patchscope "Paris"')
    if options.prompt is not None and "{x}" not in options.prompt:
        raise MechattrError("--prompt has no placeholder. Put {x} where the state goes.")
    arguments.check_outputs(options.out, ".html")
    from mechattr.cli import terminal

    plain = ma.Decoding(temperature=options.temperature, seed=options.seed or 0)
    balor = ma.BALOR(options.alpha, options.mode, **dataclasses.asdict(plain))
    if options.bare is not None:
        balor = dataclasses.replace(balor, contrast="patched")
    prompt = options.prompt or ma.Scope.entity_description().prompt
    sweep = functools.partial(
        ma.patchscope_sweep,
        arguments.load_model(options),
        options.input,
        options.word,
        [{"role": "user", "content": str(prompt)}] if options.chat else prompt,
        layers=options.layers,
        into_layers="same" if options.into_layer is None else options.into_layer,
        max_tokens=options.max_tokens,
        answers=options.answers,
    )
    patched, contrasted = sweep(decode=plain), sweep(decode=balor, plain=options.bare)
    terminal.readings(patched, contrasted)
    for path in options.out:
        (ma.viz.readings(patched) + ma.viz.readings(contrasted)).write_html(path)
        print(f"Wrote {path}")
