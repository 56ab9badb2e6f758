"""`mechattr report`: what a run found."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import outputs

SUMMARY = "print the table of a run, and write it as a page or as CSV"


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="mechattr report", description=SUMMARY)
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
    outputs.check(options.out, {".html": "page", ".csv": "table"})
    results = ma.Run(options.folder, wrong=options.wrong, pooled=options.pooled)
    show(results)
    for path in options.out:
        write = results.write_csv if path.suffix.lower() == ".csv" else results.report().write_html
        write(path)
        outputs.say_written(path)


def show(results: Any) -> None:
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
