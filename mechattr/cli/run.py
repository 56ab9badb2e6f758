"""`mechattr run`: methods by metrics over a data set."""

import argparse
import os
from collections.abc import Sequence

import mechattr as ma
from mechattr.cli import arguments, report
from mechattr.support.errors import MechattrError

SUMMARY = "score methods over a data set; the same command resumes, or adds what is missing"


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "run",
        SUMMARY,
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
    options, methods, metrics = arguments.parse(_parser(), argv, _check)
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
        report.show(results)


def _check(options: argparse.Namespace) -> None:
    if options.dry_run and not options.out:
        options.out = os.devnull
    if not (options.input and options.out):
        raise MechattrError(
            "Give the data and a folder, as in: mechattr run data.csv --out results"
        )
