"""`mechattr circuit`: from a file of prompt pairs to a tested circuit."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments
from mechattr.cli.arguments import SUMMARIES
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, warn

_ENOUGH = 0.85
_FEWEST_PAIRS = 4


def _circuit_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mechattr circuit", description=SUMMARIES["circuit"], allow_abbrev=False
    )
    add = parser.add_argument
    add("input", metavar="PAIRS", help="any file that `mechattr run` reads, or hf:NAME:SPLIT")
    arguments.add_encoding(parser)
    add("--text-column", metavar="C", help="default: text, prompt, sentence or review")
    add("--template", help="a prompt over the columns, in place of one column")
    add(
        "--counterfactual",
        metavar="TEMPLATE",
        default="{counterfactual}",
        help="default: %(default)s",
    )
    add("--target", metavar="TEMPLATE", help="default: the column target, or the model's answer")
    add("--foil", metavar="TEMPLATE", help="default: the column foil, if there is one")
    arguments.add_readout(parser)
    add("--limit", type=int, metavar="N", help="only the first N rows")
    add(
        "--unequal",
        choices=["refuse", "align", "skip"],
        default="refuse",
        help="for a pair of unequal lengths (default: %(default)s)",
    )
    add(
        "--method",
        choices=["eap-ig", "eap", "edge-patching"],
        default="eap-ig",
        help="default: %(default)s",
    )
    add(
        "--steps",
        type=int,
        default=defaults.EAP_IG_STEPS,
        metavar="N",
        help="of eap-ig (default: %(default)s)",
    )
    add(
        "--edges",
        type=int,
        metavar="N",
        help=f"default: the first of MIB's sizes to reach {_ENOUGH} on the half that found it",
    )
    about = "also test the ranking at MIB's ten sizes, which takes several times as long"
    add("--curve", action=argparse.BooleanOptionalAction, help=about)
    add("--seed", type=int, default=0, help="for the halves and the random circuits (default: 0)")
    add("--out", type=Path, action="append", default=[], help="a .html page or a .json circuit")
    add("--mib", type=Path, metavar="FILE", help="a .json in MIB's format")
    about = "give each head its own keys and values, as MIB does (default: with --curve or --mib)"
    add("--ungroup", action=argparse.BooleanOptionalAction, help=about)
    arguments.add_model(parser)
    return parser


def circuit(argv: Sequence[str]) -> None:
    options = _circuit_parser().parse_args(argv)
    arguments.check_outputs(options.out, {".html": "page", ".json": "circuit"}, options.input)
    if options.mib:
        arguments.check_outputs([options.mib], {".json": "MIB circuit"}, options.input)
        if options.mib.resolve() in map(Path.resolve, options.out):
            raise MechattrError("--mib and --out name the same file. Give each its own.")
    for name in ("limit", "edges", "steps"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise MechattrError(f"--{name} must be at least 1, not {count}.")
    from mechattr.circuits.paths import aligned_pairs, pairs_of
    from mechattr.cli import terminal
    from mechattr.core.edges import in_words
    from mechattr.data.task import read_pairs
    from mechattr.viz.circuits import summary

    templates = ("text_column", "template", "target", "foil")
    task = ma.Task(**{name: getattr(options, name) for name in templates})
    rows = read_pairs(options.input, task, options.counterfactual, options.limit, options.encoding)
    _require_enough(len(rows))
    is_for_mib = bool(options.curve or options.mib)
    ungroup = is_for_mib if options.ungroup is None else options.ungroup
    model = ma.load(options.model, ungroup=ungroup, **arguments.loading_options(options))
    every = ma.Circuit.of(model)
    if (options.edges or 0) > len(every):
        raise MechattrError(f"The model has only {len(every)} edges. Lower --edges.")
    examples = pairs_of(model, rows, options.readout, options.unequal)
    if len(examples) < len(rows):
        warn(
            f"{len(rows) - len(examples)} of {len(rows)} pairs differ in length, and are left out."
        )
    if examples:
        aligned_pairs(model, examples)  # Both halves are checked before any file is written.
    finding, testing = _halves(examples, options.seed)
    print(f"{len(finding)} pairs find the circuit, and {len(testing)} test it. The first:")
    print(terminal.inert(f"  {_question(finding[0])}"), flush=True)
    method = {
        "eap-ig": ma.EAPIG(options.steps),
        "eap": ma.EAP(),
        "edge-patching": ma.EdgePatching(),
    }
    scores = method[options.method](model, finding)
    circuit = scores.top(options.edges) if options.edges else _smallest(model, scores, finding)
    # Written before the test, so that an error there loses nothing.
    for path in options.out:
        if path.suffix.lower() == ".json":
            circuit.save(path)
            arguments.say_written(path)
    if options.mib:
        circuit.write_mib(options.mib)
        arguments.say_written(options.mib)
    strongest = circuit.frame().sort_values("score", key=abs, ascending=False).head(10)
    lines = [
        [in_words(source), in_words(end), f"{score:+.3g}"]
        for source, end, score in strongest.to_numpy()
    ]
    terminal.lines([["source", "destination", "score"], *lines], f"\n{circuit}")
    found = ma.faithfulness(model, circuit, testing, curve=bool(options.curve), seed=options.seed)
    terminal.lines(summary(found), "On the held-out pairs, with 95% intervals:")
    print(found.finding)
    if found.curve is not None:
        print(f"{found.areas_in_words}. The first is better higher, and the second best at 0.")
    for path in options.out:
        if path.suffix.lower() == ".html":
            (ma.viz.faithfulness(found) + ma.viz.circuit(circuit)).write_html(path)
            arguments.say_written(path)


def _require_enough(count: int) -> None:
    if count < _FEWEST_PAIRS:
        raise MechattrError(
            f"There are {count} different pairs. Give at least {_FEWEST_PAIRS}, and better 100: "
            "half find the circuit, and half test it."
        )


def _halves(examples: list[Any], seed: int) -> tuple[list[Any], list[Any]]:
    """The pairs that share a prompt stay together, or it would not be held out."""
    import torch

    from mechattr.support.numbers import stream

    by_prompt: dict[str, list[Any]] = {}
    for example in examples:
        by_prompt.setdefault(example.prompt, []).append(example)
    _require_enough(len(by_prompt))
    groups = list(by_prompt.values())
    order = torch.randperm(len(groups), generator=stream("halves", seed))
    finding, testing = ([e for index in half for e in groups[index]] for half in order.chunk(2))
    return finding, testing


def _smallest(model: Any, scores: Any, examples: list[Any]) -> Any:
    from mechattr.circuits.faithfulness import smallest_faithful

    circuit = smallest_faithful(model, scores, examples, _ENOUGH)
    print(f"Its size is the first of MIB's to reach {_ENOUGH} on the pairs that found it.")
    return circuit


def _question(example: Any) -> str:
    from mechattr.core.readouts import readout_name

    against = ", less its foil's," if example.has_foil else ""
    return (
        f"The {readout_name(example.readout)} of {example.output!r}{against} after "
        f"{example.prompt!r}. Its counterfactual is {example.counterfactual.text!r}."
    )
