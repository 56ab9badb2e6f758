"""`mechattr explain`: from a prompt to an explanation and its scores."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments
from mechattr.core.errors import MechattrError

SUMMARY = "explain a model's answer to one prompt, and score the explanation"


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser("explain", SUMMARY, "PROMPT", "the text that the model is given")
    add = parser.add_argument
    add("--target", help="the text or class to explain (default: the model's own answer)")
    add("--foil", help="explain the target as against this text or class")
    add(
        "--gold", action="append", default=[], metavar="TEXT", help="a piece of the human rationale"
    )
    add("--by", choices=["words", "sentences"], help="pool what is shown and saved")
    add("--special", action="store_true", help="colour BOS and template tokens too")
    add(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a .html page or a .json attribution",
    )
    return parser


def _check(options: argparse.Namespace) -> None:
    if not options.input:
        raise MechattrError('The prompt is empty or missing. Try: mechattr explain "The sky is"')
    if options.max_tokens < 1:
        raise MechattrError("--max-tokens must be at least 1.")
    arguments.check_outputs(options.out, ".html", ".json")


def run(argv: Sequence[str]) -> None:
    options, methods, metrics = arguments.parse(_parser(), argv, _check)
    from mechattr.cli import terminal

    model = arguments.load_model(options)
    example = _example(model, options)
    terminal.answer(example, float(model.log_probs(example).sum()))
    attributions = {
        name: _explain(name, method, model, example) for name, method in methods.items()
    }
    shown = {n: a.by(getattr(ma, options.by)) if options.by else a for n, a in attributions.items()}
    for attribution in shown.values():
        terminal.coloured(attribution, options.special)
    pages = [path for path in options.out if path.suffix.lower() == ".html"]
    # Written before the scoring too, so that an error or an interruption there loses nothing.
    written = _save([path for path in options.out if path not in pages], shown)
    for path in pages:
        ma.viz.compare(list(shown.values()), special=options.special).write_html(path)
    scores = _score(
        model, list(methods.values()), list(attributions.values()), list(metrics.values())
    )
    terminal.table(scores)
    for path in pages:
        _page(list(shown.values()), scores, options.special).write_html(path)
    for path in (*written, *pages):
        print(f"Wrote {path}")


def _example(model: Any, options: argparse.Namespace) -> Any:
    prompt = [{"role": "user", "content": options.input}] if options.chat else options.input
    if options.target is not None or model.engine.backend.is_classifier:
        return model.example(
            prompt, options.target, foil=options.foil, readout=options.readout, gold=options.gold
        )
    start = (
        model.example(prompt, readout=options.readout, gold=options.gold)
        if options.gold
        else prompt
    )
    return model.generate(
        start,
        options.max_tokens,
        temperature=options.temperature,
        seed=options.seed or 0,
        foil=options.foil,
        readout=options.readout,
    )


def _explain(name: str, method: Any, model: Any, example: Any) -> Any:
    attribution = method(model, example)
    if not isinstance(attribution, ma.Attribution):
        raise MechattrError(f"{name} must return ma.Attribution(example, scores).")
    if attribution.method == "custom":
        attribution.method = name
    return attribution


def _score(
    model: Any, methods: list[Any], attributions: list[Any], metrics: list[Any]
) -> list[list[Any]]:
    """A row for each method, followed by one for its shuffled control where that has a meaning."""
    from mechattr.metrics.evaluate import judges_a_method

    judges = list(filter(judges_a_method, metrics))
    scorers = [metric for metric in metrics if metric not in judges]
    table = ma.evaluate(model, [one for a in attributions for one in (a, a.shuffled())], scorers)
    for row, method, attribution in zip(table[::2], methods, attributions, strict=True):
        verdicts = [judge(model, method, attribution.example) for judge in judges]
        row += [dataclasses.replace(verdict, method=attribution.method) for verdict in verdicts]
    return [row for row in table if row]


def _save(paths: list[Path], attributions: dict[str, Any]) -> list[Path]:
    """With several methods, each gets a file of its own: `a.json` becomes `a.saliency.json`."""
    files = {
        path.with_stem(f"{path.stem}.{name.replace(':', '.')}")
        if len(attributions) > 1
        else path: attribution
        for path in paths
        for name, attribution in attributions.items()
    }
    for file, attribution in files.items():
        attribution.save(file)
    return list(files)


def _page(attributions: list[Any], scores: list[list[Any]], special: bool) -> Any:
    view = ma.viz.compare(attributions, scores, special=special)
    if any(score.curve is not None for row in scores for score in row):
        view += ma.viz.curves(scores)
    for attribution in attributions:
        if len(attribution.rows) > 1:
            view += ma.viz.heatmap(attribution, special=special)
    return view
