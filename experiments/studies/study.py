"""What the studies share: their arguments, and how a published finding is judged."""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import public_data
import scipy.stats

import mechattr as ma

Statistic = Callable[..., Any]
_WORKERS = {"--workers": {"type": int, "metavar": "N", "help": "run on Ray"}}


def main(
    study: Callable[[argparse.Namespace], Iterable[str]],
    about: str | None,
    model: str,
    presets: Mapping[str, Any],
    flags: Mapping[str, Any] = _WORKERS,
) -> None:
    """Run a study, which yields pieces of Markdown, and keep them as findings.md in its folder."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=model, help="default: %(default)s")
    add("--data", type=Path, help="a folder of JSONL files (default: download the rows)")
    add("--preset", choices=list(presets), default="two-cores", help="default: %(default)s")
    add("--rows", type=int, metavar="N", help="at most this many rows of each data set")
    for flag, settings in flags.items():
        add(flag, **settings)
    add("--out", type=Path, required=True, help="a folder; the same command resumes")
    options = parser.parse_args()
    options.preset = presets[options.preset]
    try:
        text = "\n\n".join(study(options)) + "\n"
    except ma.MechattrError as error:
        sys.exit(f"error: {error}")
    (options.out / "findings.md").write_text(text, encoding="utf-8")
    print(text)


def sample(
    options: argparse.Namespace,
    name: str,
    text: Callable[[public_data.Row], str],
    count: int,
    words: int | None,
) -> list[public_data.Row]:
    """The first `count` rows of a data set whose `text` has at most `words` words."""
    count, rows = min(count, options.rows or count), public_data.rows(name, options.data)
    short = [row for row in rows if words is None or len(text(row).split()) <= words]
    if len(short) < count:
        raise ma.MechattrError(f"{name} has {len(short)} usable rows of {count}. Set --rows.")
    return short[:count]


def kept(
    options: argparse.Namespace, name: str, settings: Any, measure: Callable[[], Iterable[Any]]
) -> pd.DataFrame:
    """The records that `measure` yields, from the study's folder if it has made them before."""
    file, key = options.out / f"{name}.json", repr((options.model, settings))
    if not file.exists():
        text = json.dumps({"settings": key, "records": list(measure())})
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    stored = json.loads(file.read_bytes())
    if stored["settings"] != key:
        raise ma.MechattrError(f"{file} was made with other settings. Choose another --out.")
    return pd.DataFrame(stored["records"])


@functools.cache
def frame_of(run: Any) -> pd.DataFrame:
    """A finished run is read once."""
    return run.frame()


def by_row(run: Any, metric: str, value: Any = "value", shuffled: bool = False) -> pd.DataFrame:
    """Rows by methods. `value` is a column of the run's frame, or a function of its `details`."""
    frame = frame_of(run)
    frame = frame[(frame["metric"] == metric) & (frame["shuffled"] == shuffled)]
    values = frame["details"].map(value) if callable(value) else frame[value]
    table = frame.assign(x=values.astype(float)).pivot(index="row", columns="method", values="x")
    return table[list(frame["method"].unique())]


def interval(*samples: Any, statistic: Statistic = np.mean) -> tuple[float, float, float]:
    """A statistic of paired samples, with a 95% interval from 1,000 resamples of the rows."""
    columns = tuple(pd.concat(samples, axis=1).dropna().to_numpy().T)
    if len(columns[0]) < 2:
        return statistic(*columns) if len(columns[0]) else np.nan, np.nan, np.nan
    return statistic(*columns), *bootstrap(columns, statistic, paired=True)


def bootstrap(samples: Any, statistic: Statistic, paired: bool = False) -> tuple[float, float]:
    """The ends of a 95% interval. Unless they are `paired`, each sample is resampled on its own."""
    found = scipy.stats.bootstrap(
        samples,
        statistic,
        n_resamples=1000,
        paired=paired,
        vectorized=False,
        method="percentile",
        random_state=0,
    )
    low, high = np.nanquantile(found.bootstrap_distribution, [0.025, 0.975])
    return low, high


def figure(values: Any, statistic: Statistic = np.mean) -> str:
    return "{:.3f} [{:.3f}, {:.3f}]".format(*interval(values, statistic=statistic))


def lead(values: pd.DataFrame, what: str, one: str, *others: str) -> dict[str, Any]:
    """How far one method is above each of the others, row by row."""
    return {f"{what}, {one} less {other}": values[one] - values[other] for other in others}


def finding(claim: str, contrasts: Mapping[str, Any], statistic: Statistic = np.mean) -> list[str]:
    """A line for a claim that holds if each contrast, a difference for each row, is above 0.

    It is reproduced if every interval is above 0, and not reproduced if one is below. The contrast
    shown is the one that decides, or the nearest to deciding against the claim.
    """
    bounds = {name: interval(values, statistic=statistic) for name, values in contrasts.items()}
    refuted = [name for name in bounds if bounds[name][2] < 0]
    shown = min(refuted or bounds, key=lambda name: bounds[name][2 if refuted else 1])
    held = all(low > 0 for _, low, _ in bounds.values())
    verdict = "reproduced" if held else "not reproduced" if refuted else "undecided"
    values = contrasts[shown]
    return [claim, f"{shown}: {figure(values, statistic)}", str(values.count()), verdict]


def absence(claim: str, contrast: Mapping[str, Any]) -> list[str]:
    """A line for a claim that a contrast is not above 0. An interval around 0 does not prove it."""
    *line, verdict = finding(claim, contrast)
    opposite = {"reproduced": "not reproduced", "not reproduced": "reproduced"}
    return [*line, opposite.get(verdict, verdict)]


def findings(lines: Iterable[list[str]]) -> str:
    return table(["Published", "Ours [95%]", "n", "Verdict"], lines)


def table(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    names = list(header)
    rows = [names, ["---"] * len(names), *lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def means(columns: Mapping[str, pd.DataFrame]) -> str:
    """Methods down and the named tables across, each cell a mean over the rows."""
    joined = pd.concat({name: values.mean() for name, values in columns.items()}, axis=1)
    return shown(joined.rename_axis("Method"))


def pivot(records: pd.DataFrame, value: str, down: Any, across: Any) -> pd.DataFrame:
    """Means, in the order that the records came in."""
    return records.pivot_table(value, down, across, sort=False)


def shown(frame: pd.DataFrame) -> str:
    cells = frame.map(lambda x: "–" if np.isnan(x) else f"{x:.0f}" if x >= 20 else f"{x:.3f}")
    flat = cells.reset_index()
    return table(map(str, flat.columns), flat.astype(str).to_numpy())
