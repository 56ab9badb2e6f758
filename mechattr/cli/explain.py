"""`mechattr explain`: from a prompt to an explanation, its scores and a verdict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments, defaults, prompt

SUMMARY = "explain a model's answer to one prompt, and say how far to trust the explanation"


def run(argv: Sequence[str]) -> None:
    parser = prompt.parser("explain", SUMMARY, "attribution")
    add = parser.add_argument
    add("--by", choices=["words", "sentences"], help="pool what is shown and saved")
    add("--special", action="store_true", help="colour BOS and template tokens too")
    options, methods, metrics = arguments.parse(parser, argv, prompt.check)
    from mechattr.cli import terminal
    from mechattr.explanations.explanation import page, score_table, scored
    from mechattr.metrics.evaluate import Scorer

    model = arguments.load_model(options)
    example = prompt.example(model, options, defaults.readout(options))
    terminal.answer(model, example)
    attributions = {name: _attribution(model, example, name, methods[name]) for name in methods}
    shown = {n: a.by(getattr(ma, options.by)) if options.by else a for n, a in attributions.items()}
    for attribution in shown.values():
        terminal.coloured(attribution, options.special)
    pages = [path for path in options.out if path.suffix.lower() == ".html"]
    # Written before the scoring too, so that an error or an interruption there loses nothing.
    written = _save([path for path in options.out if path not in pages], shown)
    for path in pages:
        ma.viz.compare(list(shown.values()), special=options.special).write_html(path)
    scorer = Scorer(model)
    explanations = [
        scored(scorer, methods[name], attribution, list(metrics.values()), options.seed or 0)
        for name, attribution in attributions.items()
    ]
    terminal.table(score_table(explanations))
    terminal.verdicts(explanations)
    for path in pages:
        page(explanations, list(shown.values()), options.special).write_html(path)
    for path in (*written, *pages):
        print(f"Wrote {path}")


def _attribution(model: Any, example: Any, name: str, method: Any) -> Any:
    """A user's own method goes by the name that it was given, unless it signs its result."""
    from mechattr.runtime.attributing import attribute_one

    def named(model: Any, example: Any) -> Any:
        return attribute_one(method, model, example, name)

    return ma.explain(model, example, method=named, metrics=[]).attribution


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
