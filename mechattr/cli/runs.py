"""`mechattr run` scores methods over a data set, and `mechattr report` says what it found."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import arguments
from mechattr.cli.arguments import SUMMARIES
from mechattr.support.errors import MechattrError


def _run_parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "run",
        SUMMARIES["run"],
        "DATA",
        "a .csv, .tsv, .txt, .json, .jsonl, .parquet or .xlsx file, or hf:NAME:SPLIT",
        arguments.FOR_A_RUN,
    )
    add = parser.add_argument
    add("--out", metavar="DIR", help="the run folder")
    add("--dry-run", action="store_true", help="show the first row and its cost; store nothing")
    arguments.add_encoding(parser)
    add("--text-column", metavar="C", help="default: text, prompt, sentence or review")
    add("--template", help="a prompt over the columns: 'Review: {text:explain} Sentiment:'")
    add("--pair", metavar="TEMPLATE", help="a classifier's second sentence, as in '{hypothesis}'")
    add("--target", metavar="TEMPLATE", help="as in ' {answer}' (default: the model's own answer)")
    add("--foil", metavar="TEMPLATE", help="explain the target as against this")
    add("--gold-column", metavar="C", help="the human rationale")
    add("--limit", type=int, metavar="N", help="only the first N rows")
    add("--label", metavar="TEMPLATE", help="the right answer, as in '{answer}'")
    add("--reply", metavar="TEXT", help="with --chat, the words that the answer begins with")
    add("--workers", type=int, metavar="N", help="run on Ray, with a model in each worker")
    add("--ray-address", metavar="ADDRESS", help="a running cluster (default: start a local one)")
    return parser


def run(argv: Sequence[str]) -> None:
    options, methods, metrics = arguments.parse(_run_parser(), argv, _run_check)
    task = ma.Task(
        text_column=options.text_column,
        template=options.template,
        target=options.target,
        foil=options.foil,
        gold_column=options.gold_column,
        label=options.label,
        chat=options.chat,
        reply=options.reply,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        readout=options.readout,
        seed=options.seed or 0,
        pair=options.pair,
    )
    results = ma.run(
        lambda: arguments.load_model(options),
        options.input,
        methods=list(methods.values()) or None,
        metrics=list(metrics.values()),
        out=options.out,
        task=task,
        limit=options.limit,
        workers=options.workers,
        ray_address=options.ray_address,
        encoding=options.encoding,
        dry_run=options.dry_run,
    )
    if not options.dry_run:
        _show(results)


def _run_check(options: argparse.Namespace) -> None:
    if options.dry_run and not options.out:
        options.out = os.devnull
    if not (options.input and options.out):
        raise MechattrError(
            "Give the data and a folder, as in: mechattr run data.csv --out results"
        )


def report(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="mechattr report", description=SUMMARIES["report"])
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a .html page or a .csv table",
    )
    parser.add_argument(
        "--wrong", choices=["keep", "zero"], default="keep", help="for rows answered wrongly"
    )
    parser.add_argument("--pooled", action="store_true", help="one mean over all examples' steps")
    options = parser.parse_args(argv)
    arguments.check_outputs(options.out, {".html": "page", ".csv": "table"})
    results = ma.Run(options.folder, wrong=options.wrong, pooled=options.pooled)
    _show(results)
    for path in options.out:
        write = results.write_csv if path.suffix.lower() == ".csv" else results.report().write_html
        write(path)
        arguments.say_written(path)


def _show(results: Any) -> None:
    from mechattr.cli import terminal
    from mechattr.runs.summary import as_text

    if results.unfinished:
        print(results.unfinished, end="\n\n")
    for heading, lines, conclusion in as_text(results.summary()):
        terminal.lines(lines, heading)
        if conclusion:
            print(terminal.inert(conclusion), end="\n\n")
    if len(correct := results.frame().groupby("row")["correct"].first().dropna()):
        hint = "" if correct.any() else " Check that the labels are spelled as the model answers."
        print(f"{correct.sum()} of {len(correct)} answers are right.{hint}")
    failures = results.failures()
    for reason, rows in list(failures.groupby("reason", sort=False)["row"])[:5]:
        print(
            terminal.inert(
                f"Failed in {rows.nunique()} of the rows, first in row {rows.iloc[0]}: {reason}"
            )
        )
    if (more := failures["reason"].nunique() - 5) > 0:
        print(f"... and {more} more reasons, which ma.Run(DIR).failures() lists.")
