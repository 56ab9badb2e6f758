"""`mechattr explain`: from a prompt to an explanation, its scores and a verdict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments, catalog, outputs, prompt
from mechattr.support import defaults

SUMMARY = "explain a model's answer to one prompt, and say how far to trust the explanation"
_LENGTH = f"{defaults.SHORT_ANSWER}, or as many as the foil has"


def run(argv: Sequence[str]) -> None:
    parser = prompt.parser(
        "explain", SUMMARY, "attribution", arguments.FOR_A_VERDICT, None, _LENGTH
    )
    add = parser.add_argument
    add(
        "--by",
        choices=["words", "sentences"],
        help="pool what is saved, and what is shown (by words, if not given)",
    )
    add("--special", action="store_true", help="colour BOS and template tokens too")
    options, methods, metrics = arguments.parse(parser, argv, prompt.check)
    from mechattr.cli import terminal
    from mechattr.explanations.explain import answer_length
    from mechattr.explanations.explanation import page, renamed, score_table, scored
    from mechattr.methods.recommended import recommended
    from mechattr.metrics.blanking import in_words

    pages = [path for path in options.out if path.suffix.lower() == ".html"]
    saved = [path for path in options.out if path not in pages]
    outputs.check([file for file, _ in _files(saved, list(methods))], options.kinds)
    model = arguments.load_model(options)
    if options.max_tokens is None and not model.is_classifier:
        options.max_tokens = answer_length(model, options.foil)
    example = prompt.example(model, options)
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
        outputs.say_written(path)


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
