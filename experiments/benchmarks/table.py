"""The columns that the benchmarks share."""

import statistics
from typing import Any

HEADER = [
    *("Work", "Peer", "Ours", "Ratio [least; most]", "Same kernel", "Bound", "Of peak"),
    *("MB (ours / peer)", "Difference"),
]
Replies = list[dict[str, Any]]


def median(replies: Replies, key: str) -> float:
    return statistics.median(reply[key] for reply in replies)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3g}x [{min(ratios):.3g}; {max(ratios):.3g}]"


def heading(case: dict[str, Any], rates: list[float]) -> str:
    return (
        f"\n{case['model']}, {case['dtype']}, {case['device']}, {case['threads']} threads; peak "
        f"{max(rates) / 1e9:.0f} GFLOP/s, and {rates[0] / 1e9:.0f} with torch's usual kernel\n\n"
        f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|"
    )


def line(
    ours: Replies,
    same_kernel: Replies,
    theirs: Replies,
    operations: tuple[float | None, float] | None,
    rates: list[float],
    times: int = 1,
) -> list[str]:
    """The measured cells. The peer would have to run so many `times` to do the whole job."""
    seconds, (peers, fewest) = median(ours, "seconds"), operations or (None, None)

    def ratios(own: Replies) -> list[float]:
        return [times * b["seconds"] / a["seconds"] for a, b in zip(own, theirs, strict=True)]

    return [
        f"{seconds:.3g} s",
        spread(ratios(ours)),
        f"{statistics.median(ratios(same_kernel)):.3g}x",
        f"{peers / fewest:.3g}x" if peers and fewest else "–",
        f"{fewest / seconds / max(rates):.0%}" if fewest else "–",
        f"{median(ours, 'memory'):.0f} / {median(theirs, 'memory'):.0f}",
    ]
