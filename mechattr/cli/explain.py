"""`mechattr explain`: from a prompt to an explanation and its scores."""

import argparse
import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import catalog
from mechattr.core.errors import MechattrError
from mechattr.core.files import check_writable

SUMMARY = "explain a model's answer to one prompt, and score the explanation"
DEFAULT_MODEL = "openai-community/gpt2"
_DEFAULT_METRICS = ["pi-soft-nc.small", "pi-soft-ns.small"]
_EPILOG = f"""Methods: {", ".join(catalog.METHODS)}. Metrics: {", ".join(catalog.METRICS)}.
NAME.PRESET takes a preset (grad-ellm.published, saliency.inseq, pi-soft-nc.small), and module:Name
is your own. Each setting is a flag: --steps 16 sets it wherever it exists, and
--integrated-gradients.steps 16 in one method. To list them: --method NAME --help."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mechattr explain",
        description=SUMMARY,
        epilog=_EPILOG,
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT")
    add("-h", "--help", action="store_true", help="show this message")
    add("--model", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)")
    add(
        "--method",
        "--methods",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="default: grad-ellm",
    )
    add(
        "--metrics",
        "--metric",
        nargs="*",
        metavar="NAME",
        help=f"default: {' '.join(_DEFAULT_METRICS)}; give none to skip scoring",
    )
    add("--target", help="the text or class to explain (default: the model's own answer)")
    add("--foil", help="explain the target as against this text or class")
    add("--readout", choices=["logit", "log_prob", "probability"], help="default: logit")
    add(
        "--gold", action="append", default=[], metavar="TEXT", help="a piece of the human rationale"
    )
    add("--chat", action="store_true", help="send the prompt as a user's message")
    add("--max-tokens", type=int, default=4, metavar="N", help="to generate (default: %(default)s)")
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="above 0, sample instead of taking the top token",
    )
    add("--seed", type=int, help="for sampling, methods and metrics (default: 0)")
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
    add("--device", help="default: cuda where there is one")
    add("--dtype", default="float32", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    return parser


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any], dict[str, Any]]:
    """Refuse what can be refused before importing torch, then add the chosen names' flags."""
    parser = _parser()
    own, settings = catalog.split_settings(parser, argv)
    options = parser.parse_args(own)
    for names in (options.method, options.metrics):
        # A list of names takes in a prompt that follows it.
        if options.prompt is None and not options.help and len(names or ()) > 1:
            options.prompt = names.pop()
    methods = options.method or ["grad-ellm"]
    metrics = _DEFAULT_METRICS if options.metrics is None else options.metrics
    for name in methods:
        catalog.check_name("method", name, catalog.METHODS)
    for name in metrics:
        catalog.check_name("metric", name, catalog.METRICS)
    if not options.help:
        _check(options)
    chosen = {}
    if not options.help or options.method or options.metrics:
        chosen = {name: catalog.find(name) for name in (*methods, *metrics)}
    catalog.add_flags(parser, chosen)
    if options.help:
        parser.print_help()
        parser.exit()
    flags = vars(parser.parse_args(settings)) | vars(options)
    built = {name: catalog.configured(name, thing, flags) for name, thing in chosen.items()}
    return options, {n: built[n] for n in methods}, {n: built[n] for n in metrics}


def _check(options: argparse.Namespace) -> None:
    if not options.prompt:
        raise MechattrError('The prompt is empty or missing. Try: mechattr explain "The sky is"')
    if options.max_tokens < 1:
        raise MechattrError("--max-tokens must be at least 1.")
    for path in options.out:
        if path.suffix.lower() not in (".html", ".json"):
            raise MechattrError(f"Cannot tell what to write to {path}. End it in .html or .json.")
        check_writable(path)


def run(argv: Sequence[str]) -> None:
    options, methods, metrics = _parse(argv)
    from mechattr.cli import terminal

    model = ma.load(
        options.model,
        device=options.device,
        dtype=options.dtype,
        trust_remote_code=options.trust_remote_code,
    )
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
    prompt = [{"role": "user", "content": options.prompt}] if options.chat else options.prompt
    if options.target is not None or model.engine.backend.is_classifier:
        target, foil = (_class(model, label) for label in (options.target, options.foil))
        return model.example(prompt, target, foil=foil, readout=options.readout, gold=options.gold)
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


def _class(model: Any, label: str | None) -> str | int | None:
    """A classifier's class may be given by its number."""
    classes = getattr(model.hooked.cfg, "classes", None)
    return int(label) if classes and label and label.isdecimal() and label not in classes else label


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
    judges = [metric for metric in metrics if "method" in inspect.signature(metric).parameters]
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
