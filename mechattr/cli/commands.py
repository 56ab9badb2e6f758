"""The commands on one prompt: `explain`, `graph`, `interactions` and `patchscope`."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments, catalog
from mechattr.cli.arguments import SUMMARIES
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, inert

_LENGTH = f"{defaults.SHORT_ANSWER}, or as many as the foil has"


_USUAL = arguments.Usual(
    lambda: ma.CAGE().base, lambda: [ma.RISE(), ma.MAS()], "grad-ellm.cage", "rise mas"
)


def explain(argv: Sequence[str]) -> None:
    parser = arguments.prompt_parser(
        "explain", SUMMARIES["explain"], "attribution", arguments.FOR_A_VERDICT, None, _LENGTH
    )
    add = parser.add_argument
    add(
        "--by",
        choices=["words", "sentences"],
        help="pool what is saved, and what is shown (by words, if not given)",
    )
    add("--special", action="store_true", help="colour BOS and template tokens too")
    options, methods, metrics = arguments.parse(parser, argv, arguments.check_prompt)
    from mechattr.cli import terminal
    from mechattr.explanations.explain import answer_length, page, renamed, score_table, scored
    from mechattr.methods.recommended import recommended
    from mechattr.metrics.necessity import in_words

    pages = [path for path in options.out if path.suffix.lower() == ".html"]
    saved = [path for path in options.out if path not in pages]
    arguments.check_outputs([file for file, _ in _files(saved, list(methods))], options.kinds)
    model = arguments.load_model(options)
    if options.max_tokens is None and not model.is_classifier:
        options.max_tokens = answer_length(model, options.foil)
    example = arguments.prompt_example(model, options)
    methods = methods or catalog.named([recommended(model.is_classifier, example.readout)])
    terminal.answer(model, example)
    attributions = {name: _attribution(model, example, name, methods[name]) for name in methods}
    pooled = {
        n: a.by(getattr(ma, options.by)) if options.by else a for n, a in attributions.items()
    }
    shown = list(map(in_words, pooled.values()))
    for attribution in renamed(shown):
        terminal.coloured(attribution, options.special)
    # Written before the scoring too, so that an error or an interruption there loses nothing.
    files = _files(saved, list(methods))
    for file, name in files:
        pooled[name].save(file)
    for path in pages:
        ma.viz.compare(shown, special=options.special).write_html(path)
    # The second half of `ma.explain`, for all the methods at once.
    added = None if options.metrics is None else list(metrics.values())
    explained = [(methods[name], attribution) for name, attribution in attributions.items()]
    explanations = scored(model, explained, added, options.seed or 0)
    terminal.table(score_table(explanations))
    terminal.verdicts(explanations)
    for path in pages:
        page(explanations, shown, options.special).write_html(path)
    for path in (*(file for file, _ in files), *pages):
        arguments.say_written(path)


def _attribution(model: Any, example: Any, name: str, method: Any) -> Any:
    """A user's own method goes by the name that it was given, unless it signs its result."""
    from mechattr.methods.base import attribute_one

    def named(model: Any, example: Any) -> Any:
        return attribute_one(method, model, example, name)

    return ma.explain(model, example, method=named, metrics=[]).attribution


def _files(paths: list[Path], methods: list[str]) -> list[tuple[Path, str]]:
    """With several methods, each gets a file of its own: `a.json` becomes `a.saliency.json`."""
    if len(methods) == 1:
        return [(path, methods[0]) for path in paths]
    return [
        (path.with_stem(f"{path.stem}.{name.replace(':', '.')}"), name)
        for path in paths
        for name in methods
    ]


def graph(argv: Sequence[str]) -> None:
    parser = arguments.prompt_parser("graph", SUMMARIES["graph"], "graph", _USUAL, None)
    add = parser.add_argument
    add("--by", choices=["sentences", "words", "tokens"], default="sentences", help="the nodes")
    add("--of", metavar="N|TEXT", help="the part of the output to trace (default: the last)")
    add("--mode", choices=["normalised", "clipped", "raw"], default="normalised")
    add("--top", type=int, default=5, metavar="N", help="sources and paths to print (default: 5)")
    about = "also write the rest again from each step, up to N times, to see which steer"
    add("--rollouts", type=int, nargs="?", const=defaults.ROLLOUTS, metavar="N", help=about)
    options, methods, metrics = arguments.parse(parser, argv, _graph_check)
    from mechattr.cli import terminal
    from mechattr.metrics.base import judges_a_method
    from mechattr.support.settings import has_setting

    if any(map(judges_a_method, metrics.values())):
        raise MechattrError("Stability and cost judge a method. Use them in mechattr explain.")
    model = arguments.load_model(options)
    example = arguments.prompt_example(model, options)
    terminal.answer(model, example)
    (method,) = methods.values() or [_USUAL.method()]
    units = None if options.by == "tokens" else getattr(ma, options.by)
    graph = ma.cage(model, example, method, units=units, mode=options.mode)
    of = int(options.of) if (options.of or "").removeprefix("-").isdecimal() else options.of
    _write(graph, of, options.out)
    terminal.graph(graph, of, options.top)
    if options.rollouts is not None:
        found = ma.rollouts(
            model, example, units=units, most=options.rollouts, seed=options.seed or 0
        )
        print(inert(f"\n{found}"))
        _write(graph, of, options.out, found)
    total = graph.attribution()
    alike: dict[str, Any] = {"pool": False} if of is None else {"pool": False, "of": of}
    scorers = [
        dataclasses.replace(metric, **alike) if has_setting(metric, "pool") else metric
        for metric in metrics.values()
    ]
    if scorers:
        direct = graph.attribution("row")
        total.method, direct.method = "CAGE", "CAGE, row baseline"
        credits = [total, direct, total.shuffled(options.seed or 0)]
        terminal.table(ma.evaluate(model, credits, scorers))
    for path in options.out:
        arguments.say_written(path)


def _graph_check(options: argparse.Namespace) -> None:
    arguments.check_prompt(options)
    if len(options.method or ()) > 1 or options.top < 1:
        raise MechattrError("A graph takes one method, and a --top of at least 1.")


def _write(graph: Any, of: Any, paths: Sequence[Any], rollouts: Any = None) -> None:
    """Before the scoring, so that an error or an interruption there loses nothing."""
    for path in sorted(paths, key=lambda path: path.suffix.lower() == ".html"):
        if path.suffix.lower() == ".html":
            ma.viz.graph(graph, of=of, rollouts=rollouts).write_html(path)
        else:
            graph.save(path)


def interactions(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr interactions", description=SUMMARIES["interactions"])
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
    arguments.add_target(parser, "a .html page")
    parser.set_defaults(command="interactions", gold=[], kinds={".html": "page"})
    options = parser.parse_args(argv)
    _interactions_check(options)
    from mechattr.cli import terminal

    fit = ma.ProxySPEX(budget=options.budget, seed=options.seed or 0)
    model = arguments.load_model(options)
    example = arguments.prompt_example(model, options)
    terminal.answer(model, example)
    units = None if options.by == "tokens" else getattr(ma, options.by)
    given = {"baseline": catalog.value(options.baseline)} if options.baseline else {}
    game = ma.token_game(model, example, units, **given)
    spectrum = fit(game if options.samples is None else _kept(game, fit, options.samples))
    terminal.interactions(spectrum, options.order, options.top)
    for path in options.out:
        ma.viz.arcs(spectrum, k=options.top, order=options.order).write_html(path)
        arguments.say_written(path)


def _interactions_check(options: argparse.Namespace) -> None:
    arguments.check_prompt(options)
    arguments.check_outputs([options.samples] if options.samples else [], {".json": "samples"})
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


def patchscope(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr patchscope", description=SUMMARIES["patchscope"])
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
    if options.top_p is not None:
        raise MechattrError("A reading takes --top-k, and not --top-p.")
    arguments.check_outputs(options.out, {".html": "page"})
    from mechattr.cli import terminal

    plain = ma.Decoding(
        temperature=options.temperature, top_k=options.top_k, seed=options.seed or 0
    )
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
        arguments.say_written(path)


def _layer(text: str) -> int | str:
    return text if text == "same" else int(text)
