"""GPT-2's circuits for indirect objects and for greater-than, beside the published figures.

The 26 heads are those of Wang et al. (arXiv 2211.00593), the edge circuits those of Hanna et al.
(arXiv 2403.17806), and CPR and CMD are MIB's (arXiv 2504.13151).
"""

import argparse
import collections
import dataclasses
import functools
import random
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
import public_data
import study
import torch

import mechattr as ma
from mechattr.circuits.faithfulness import SHARES

PRESETS = {"two-cores": {"pairs": 100, "prompts": 300}, "paper": {"pairs": 500, "prompts": 1000}}
HEADS = {
    "end": "9.9 10.0 9.6 10.7 11.10 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9 7.3 7.9 8.6 8.10",
    "second mention": "5.5 5.8 5.9 6.9 0.1 0.10 3.0",
    "after the first": "2.2 4.11",
}
"""The published heads, by the one position at which each is kept."""
SIZES = (100, 200, 1000)
PUBLISHED = {
    ("IOI", "EAP"): (3.807, 0.032, 0.032, 0.033, 2.500),
    ("IOI", "EAP-IG"): (3.807, 0.032, 0.995, 1.636, 2.434),
    ("Greater-than", "EAP"): (0.814, -0.457, 0.436, 0.660, 0.769),
    ("Greater-than", "EAP-IG"): (0.814, -0.457, 0.584, 0.732, 0.822),
}
"""Clean, corrupted, and the score at each size: results/pareto in hannamw/eap-ig-faithfulness."""
MIB = {"EAP": (1.20, 0.03), "EAP-IG": (1.85, 0.03)}
METHODS = {"EAP": ma.EAP(), "EAP-IG": ma.EAPIG(steps=5)}
FIRST_EDGE = "input->m0"
REFERENCES = 40
"""Prompts with three unrelated names, for each template's mean."""


def with_spans(model: Any, row: Any, bos: str) -> Any:
    prompt, subject = bos + row["prompt"], row["foil"]
    first, second = (match.span() for match in re.finditer(rf"{subject}\b", prompt))
    example = model.example(prompt, row["target"], foil=subject)
    after, n = example.locate(first)[1], example.n_prompt
    spans = {"after the first": range(after, after + 1), "second mention": second}
    return model.example(
        prompt, row["target"], foil=subject, spans=spans | {"end": range(n - 1, n)}
    )


def template(row: Any) -> str:
    """Without its names, its place and its object."""
    named = re.sub(rf"({row['target']}|{row['foil']})\b", " {}", row["prompt"])
    return re.sub(r"\b(the|a) \w+", r"\1 _", named)


def heads_records(model: Any, rows: list[Any], bos: str) -> Iterator[dict[str, float]]:
    """Each prompt's logit difference, with all other heads at their means and the MLPs intact."""
    rng, names = random.Random(0), sorted({row["target"] for row in rows})
    places = [position for position, heads in HEADS.items() for _ in heads.split()]
    published = [tuple(map(int, head.split("."))) for own in HEADS.values() for head in own.split()]
    cfg, by_template = model.hooked.cfg, collections.defaultdict(list)
    every = [(layer, head) for layer in range(cfg.n_layers) for head in range(cfg.n_heads)]
    for row in rows:
        by_template[template(row)].append(row)

    def unrelated(row: Any) -> Any:
        three = iter(rng.sample(names, 3))
        text = re.sub(rf"({row['target']}|{row['foil']})\b", lambda _: next(three), row["prompt"])
        return model.example(bos + text, row["target"])

    def only(heads: list[Any], fill: Any) -> Any:
        kept = [
            ma.Site("z", layer, head, place)
            for (layer, head), place in zip(heads, places, strict=True)
        ]
        return model.under(ma.ablate(ma.all_but(kept), fill))

    for own in by_template.values():
        examples = [with_spans(model, row, bos) for row in own]
        references = [unrelated(rng.choice(own)) for _ in range(REFERENCES)]
        by_position = ma.mean(model, references, by_position=True)
        views = {
            "model": model,
            "The 26 heads": only(published, by_position),
            "The same, with means that pool positions": only(
                published, ma.mean(model, references, by_position=False)
            ),
            "26 random heads": only(rng.sample(every, len(published)), by_position),
        }
        scores = {name: view.score(examples).tolist() for name, view in views.items()}
        yield from pd.DataFrame(scores).to_dict("records")


def ioi_pair(model: Any, row: Any, column: str = "counterfactual") -> Any:
    bos = model.hooked.tokenizer.bos_token
    other = bos + row[column]
    return model.example(bos + row["prompt"], row["target"], foil=row["foil"], counterfactual=other)


def greater_than_pair(model: Any, row: Any) -> Any:
    bos, years = model.hooked.tokenizer.bos_token, [f"{year:02}" for year in range(100)]
    later, others = years[row["year"] + 1 :], years[: row["year"] + 1]
    return model.example(
        bos + row["prompt"],
        ma.any_of(later),
        foil=ma.any_of(others),
        readout="probability",
        counterfactual=bos + row["counterfactual"],
    )


def halves(pairs: list[Any], count: int) -> tuple[list[Any], list[Any]]:
    """No prompt is in both."""
    distinct = list({pair.prompt: pair for pair in pairs}.values())
    count = min(count, len(distinct) // 2)
    return distinct[:count], distinct[count : 2 * count]


def size_records(model: Any, scores: Any, testing: list[Any]) -> Iterator[dict[str, Any]]:
    for size in SIZES:
        found = ma.faithfulness(model, scores.greedy(min(size, len(scores))), testing)
        yield from found.frame().assign(size=size, edges=found.n_edges).to_dict("records")


def ratio(above: Any, below: Any) -> str:
    found = study.interval(above, below, statistic=lambda a, b: a.mean() / b.mean())
    return "{:.0%} [{:.0%}, {:.0%}]".format(*found)


def heads_table(options: argparse.Namespace, model: Any, rows: list[Any]) -> str:
    columns = {}
    for name, bos in {"No BOS": "", "With BOS": model.hooked.tokenizer.bos_token}.items():
        measure = functools.partial(heads_records, model, rows, bos)
        found = study.kept(options, f"heads, {name}", len(rows), measure)
        columns[name] = {kept: ratio(found[kept], found["model"]) for kept in found.columns[1:]}
    table = pd.DataFrame(columns).assign(Published=["87%", "–", "–"]).reset_index(names="Kept")
    return f"{len(rows)} prompts.\n\n" + study.table(table.columns, table.to_numpy())


def edges_table(options: argparse.Namespace, model: Any, tasks: dict[str, Any]) -> str:
    lines = []
    for (task, name), published in PUBLISHED.items():
        finding, testing = tasks[task]

        def measure(name: str = name, finding: Any = finding, testing: Any = testing) -> Any:
            return size_records(model, METHODS[name](model, finding), testing)

        found = study.kept(options, f"{task}, {name}", len(finding), measure)
        cells = [f"{found[end].mean():.2f}" for end in ("clean", "corrupted")]
        for _, own in found.groupby("size"):
            cells.append("{:.2f} [{:.2f}, {:.2f}]".format(*study.interval(own["circuit"])))
        cells = [f"{cell} ({theirs:.2f})" for cell, theirs in zip(cells, published, strict=True)]
        lines.append([task, name, *cells, f"{found.query('size == 1000')['random'].mean():.2f}"])
    sizes = [f"{size:,} edges" for size in SIZES]
    return study.table(["Task", "Method", "Clean", "Corrupted", *sizes, "1,000 at random"], lines)


def areas_table(options: argparse.Namespace, model: Any, finding: Any, testing: Any) -> str:
    def measure() -> Iterator[dict[str, Any]]:
        for name, method in METHODS.items():
            found = ma.faithfulness(model, method(model, finding).top(0), testing, curve=True)
            yield {"method": name, "cpr": found.cpr, "cmd": found.cmd}

    lines = [
        [
            one.method,
            f"{one.cpr:.2f} ({MIB[one.method][0]:.2f})",
            f"{one.cmd:.2f} ({MIB[one.method][1]:.2f})",
        ]
        for one in study.kept(options, "areas", len(finding), measure).itertuples()
    ]
    return study.table(["Method", "CPR", "CMD"], lines)


def first_edge_table(options: argparse.Namespace, model: Any, finding: Any, testing: Any) -> str:
    """Whether EAP's low CPR turns on the sign of its score for the edge into the first MLP."""

    def each_pair() -> Iterator[dict[str, float]]:
        return ({"score": ma.EAP()(model, pair)[FIRST_EDGE]} for pair in finding)

    def areas() -> Iterator[dict[str, Any]]:
        eap = ma.EAP()(model, finding)
        first = eap.graph.chosen([FIRST_EDGE])
        rankings = {
            "EAP": eap,
            "EAP, with that edge forced in": dataclasses.replace(
                eap, scores=eap.scores.masked_fill(first, eap.scores.max())
            ),
            "EAP-IG, at left points": ma.EAPIG(5, "left")(model, finding),
        }
        clean, corrupted = model.score(testing), model.score([one.swapped() for one in testing])
        for name, scores in rankings.items():
            circuits = (scores.top(int(share * len(scores)), signed=True) for share in SHARES[:-1])
            curve = [*(model.under(one).score(testing) for one in circuits), clean]
            gains = torch.trapezoid(torch.stack(curve) - corrupted, torch.tensor(SHARES), dim=0)
            for gain, gap in zip(gains.tolist(), (clean - corrupted).tolist(), strict=True):
                yield {"ranking": name, "gain": gain, "gap": gap}

    scores = study.kept(options, "first edge", len(finding), each_pair)["score"]
    lines = []
    for name, own in study.kept(options, "forced", len(testing), areas).groupby("ranking"):
        cpr = study.interval(own.gain, own.gap, statistic=lambda a, b: a.mean() / b.mean())
        lines.append([name, "{:.2f} [{:.2f}, {:.2f}]".format(*cpr)])
    table = study.table(["Ranking", f"CPR on {len(testing)} pairs"], lines)
    return f"EAP gives {FIRST_EDGE} {study.figure(scores)}.\n\n{table}"


def backups_table(options: argparse.Namespace, model: Any, finding: Any, testing: Any) -> str:
    """A head that matters more once a name mover is gone has a negative interaction with it."""
    movers = {"9.9", "9.6", "10.0"}

    def measure() -> Iterator[dict[str, Any]]:
        circuit = METHODS["EAP-IG"](model, finding).top(1000)
        game = ma.circuit_game(model, circuit, testing[:4], heads=ma.Site("z", [9, 10, 11]))
        spectrum = ma.ProxySPEX()(game)
        for pair in spectrum.strongest(order=2, k=None):
            if len(others := set(pair.names) - movers) == 1:
                fit = {"players": len(game.players), "r2": spectrum.r2}
                yield {"head": min(others), "interaction": pair.score, **fit}

    found = study.kept(options, "backups", len(finding), measure)
    totals = found.groupby("head")["interaction"].sum().nsmallest(8)
    groups = dict.fromkeys(HEADS["end"].split()[5:13], "backup")
    groups |= dict.fromkeys(["10.7", "11.10"], "negative name mover")
    lines = [[head, f"{total:+.2f}", groups.get(head, "–")] for head, total in totals.items()]
    fit = f"{found['players'][0]} heads, held-out R² {found['r2'][0]:.2f}.\n\n"
    return fit + study.table(["Head", "Interaction with the name movers", "Published as"], lines)


def circuits(options: argparse.Namespace) -> Iterator[str]:
    model, preset = ma.load(options.model), options.preset
    ioi, years = (
        public_data.rows(name, options.data)[: options.rows] for name in ("ioi", "greater_than")
    )
    yield "## The 26 heads: their share of the logit difference"
    yield heads_table(options, model, ioi[: preset["prompts"]])
    tasks = {
        "IOI": halves([ioi_pair(model, row) for row in ioi], preset["pairs"]),
        "Greater-than": halves([greater_than_pair(model, row) for row in years], preset["pairs"]),
    }
    yield "## Greedy circuits: their score on held-out pairs, with the published one in brackets"
    yield edges_table(options, model, tasks)
    yield "## Heads of layers 9 to 11 that stand in for the name movers"
    yield backups_table(options, model, *tasks["IOI"])
    swapped = [ioi_pair(model, row, "counterfactual_swapped") for row in ioi]
    yield "## MIB's areas, where the counterfactual makes the indirect object the giver"
    finding, testing = halves(swapped, preset["pairs"])
    yield areas_table(options, model, finding, testing)
    yield first_edge_table(options, model, finding, testing[: preset["pairs"] // 2])


if __name__ == "__main__":
    study.main(circuits, __doc__, "openai-community/gpt2", PRESETS, flags={})
