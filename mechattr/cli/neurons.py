"""`mechattr neurons`: one answer, traced through the model's neurons."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import mechattr as ma
from mechattr.cli import arguments
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, inert

_KINDS = {".html": "page", ".json": "neuron-graph"}


def neurons(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    if not options.input or options.nodes < 1:
        raise MechattrError('Give a prompt, and --nodes from 1 up: mechattr neurons "The sky is"')
    arguments.check_outputs(options.out, _KINDS)
    if exported := options.neuronpedia:
        arguments.check_outputs([exported], {".json": "Neuronpedia graph"})
        if exported.resolve() in map(Path.resolve, options.out):
            raise MechattrError("--neuronpedia and --out name the same file. Give each its own.")
    from mechattr.cli import terminal
    from mechattr.viz.neuron_graphs import top_neurons

    model = arguments.load_model(options)
    prompt, other = (
        [{"role": "user", "content": text}] if options.chat and text else text
        for text in (options.input, options.counterfactual)
    )
    target = model.generate(prompt, 1).targets[0] if options.target is None else options.target
    given = {"foil": options.foil, "readout": options.readout, "counterfactual": other}
    example = model.example(prompt, target, **given)
    terminal.answer(model, example)
    graph = ma.neuron_graph(model, example, options.nodes, seed=options.seed)
    for path in options.out:
        (ma.viz.neurons(graph).write_html if path.suffix.lower() == ".html" else graph.save)(path)
    if exported:
        graph.write_neuronpedia(exported)
    terminal.lines(top_neurons(graph))
    print(inert(str(graph.test)))
    for path in filter(None, [*options.out, exported]):
        arguments.say_written(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mechattr neurons", description=arguments.SUMMARIES["neurons"])
    add = parser.add_argument
    add("input", nargs="?", metavar="PROMPT", help="the text that the model is given")
    add("--target", help="the answer to trace (default: the model's next token)")
    add("--foil", help="trace the target as against this answer")
    add("--counterfactual", metavar="TEXT", help="a prompt as long, to patch the neurons from")
    add("--chat", action="store_true", help="send the prompt as a user's message")
    arguments.add_readout(parser)
    about = "neurons to keep (default: %(default)s)"
    add("--nodes", type=int, default=defaults.NEURONS, metavar="N", help=about)
    add("--seed", type=int, default=0, help="for the random neurons (default: 0)")
    about = "a .html page or a .json graph"
    add("--out", action="append", default=[], type=Path, metavar="FILE", help=about)
    add("--neuronpedia", type=Path, metavar="FILE", help="a .json in Neuronpedia's format")
    arguments.add_model(parser)
    return parser
