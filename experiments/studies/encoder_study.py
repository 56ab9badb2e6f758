"""Integrated Gradients, rollout and SHAP on a sentiment classifier, after arXiv 2604.15371.

The paper's findings are in words, so every metric here is our choice. What is explained is the
logit of the predicted class less the other's.

    python experiments/studies/encoder_study.py --out encoders
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import public_data
import study
from study import by_row, finding, lead

import mechattr as ma


@dataclasses.dataclass(frozen=True)
class Preset:
    sizes: dict[str, tuple[int, int | None]]
    """For each part, the number of rows and the most words that one may have."""
    seeds: int
    kernel_budgets: tuple[int, ...]
    """The last serves everywhere, and the others show how stability grows."""
    pi_soft: tuple[Any, Any]


PRESETS = {
    "two-cores": Preset(
        {"cost": (5, 16), "faithfulness": (30, 16), "stability": (10, 12), "rationales": (24, 16)},
        seeds=2,
        kernel_budgets=(64, 128, 256),
        pi_soft=(ma.PiSoftNC.small(), ma.PiSoftNS.small()),
    ),
    "paper": Preset(
        dict.fromkeys(["cost", "faithfulness", "stability", "rationales"], (200, None)),
        seeds=5,
        kernel_budgets=(256, 512, 1024, 2048),
        pi_soft=(ma.PiSoftNC(), ma.PiSoftNS()),
    ),
}
SHAP = ("Partition SHAP", "KernelSHAP")


def runs(options: argparse.Namespace) -> dict[str, Any]:
    preset, model = options.preset, ma.load(options.model)
    if len(getattr(model.hooked.cfg, "classes", ())) != 2:
        raise ma.MechattrError("This study needs a classifier with two classes.")
    *fewer, budget = preset.kernel_budgets
    perturbing = {
        "IG": ma.IntegratedGradients(steps=50, baseline="pad"),
        "Partition SHAP": ma.PartitionSHAP(baseline="mask"),
        "KernelSHAP": ma.KernelSHAP(budget=budget, baseline="mask"),
    }
    others = {
        "Rollout": ma.Rollout(),
        "Occlusion": ma.Occlusion(baseline="mask"),
        "Random": ma.Random(),
    }

    def example(row: public_data.Row) -> Any:
        (predicted,) = model.example(row["text"]).targets
        gold = row.get("rationale_spans", ())
        return model.example(
            row["text"], predicted, foil=1 - predicted, readout="logit", gold=gold, id=row["id"]
        )

    def run(part: str, methods: Any, metrics: Any, data: str = "sst2") -> Any:
        rows = study.sample(options, data, lambda row: row["text"], *preset.sizes[part])
        return ma.run(
            functools.partial(ma.load, options.model),
            [example(row) for row in rows],
            methods=methods,
            metrics=metrics,
            out=options.out / part,
            # Workers would share the cores that are being timed.
            workers=None if part == "cost" else options.workers,
        )

    methods = perturbing | others
    faithfulness: dict[str, Any] = {
        "Comprehensiveness": ma.Comprehensiveness(baseline="mask"),
        "Comprehensiveness, deleting": ma.Comprehensiveness(baseline="delete"),
        "Sufficiency": ma.Sufficiency(baseline="mask"),
        "Deletion": ma.Deletion(baseline="mask"),
        "Insertion": ma.Insertion(baseline="mask"),
        "π-Soft-NC": preset.pi_soft[0],
        "π-Soft-NS": preset.pi_soft[1],
    }
    # The methods explain one class against the other, and the paper's metrics its probability.
    faithfulness = {
        name: dataclasses.replace(metric, follow="prediction")
        for name, metric in faithfulness.items()
    }
    faithfulness["Token classes"] = ma.TokenClassMass()
    done = {"cost": run("cost", methods, {"Cost": ma.Cost(runs=1)})}
    done["faithfulness"] = run("faithfulness", methods, faithfulness)
    rationales = {"AUPRC": ma.AUPRC(signed="abs"), "F1": ma.TokenF1(signed="abs")}
    done["rationales"] = run("rationales", methods, rationales, "eraser_movie_sentences")
    budgets = {
        f"KernelSHAP, {few} passes": ma.KernelSHAP(budget=few, baseline="mask") for few in fewer
    }
    run("stability", methods, {"Inputs": ma.InputStability()})
    run("stability", methods | budgets, {"Seeds": ma.SeedStability(runs=preset.seeds)})
    done["stability"] = run("stability", perturbing, {"Baselines": ma.BaselineStability()})
    return done


def report(options: argparse.Namespace) -> Iterator[str]:
    done = runs(options)
    for name, run in done.items():
        run.report().write_html(options.out / f"{name}.html")
    cost, faithfulness, stability = (
        functools.partial(by_row, done[part]) for part in ("cost", "faithfulness", "stability")
    )

    def share(name: str) -> Any:
        return faithfulness("Token classes", lambda found: found["share"].get(name))

    def enrichment(name: str) -> Any:
        return faithfulness(
            "Token classes", lambda found: found["without_special"]["enrichment"].get(name)
        )

    inputs, seeds, baselines = map(stability, ("Inputs", "Seeds", "Baselines"))
    auprc, seconds = by_row(done["rationales"], "AUPRC"), cost("Cost")
    drop, stop = faithfulness("Comprehensiveness"), enrichment("stop")
    slower = {name: lead(seconds, "Seconds", name, "Rollout") for name in ("IG", *SHAP)}
    claims = {
        "IG is the most stable": lead(inputs, "Spearman on similar inputs", "IG", "Rollout", *SHAP),
        "IG picks sentiment words": lead(auprc, "AUPRC on human rationales", "IG", "Random"),
        "Rollout is cheap": {k: v for one in slower.values() for k, v in one.items()},
        "Rollout is less faithful": lead(drop, "Comprehensiveness", "IG", "Rollout"),
        "Rollout stresses special tokens": lead(share("special"), "Share", "Rollout", "Random"),
        "Rollout stresses punctuation": lead(
            enrichment("punctuation"), "Enrichment", "Rollout", "Random", "IG"
        ),
        "Rollout stresses stop words": lead(stop, "Enrichment", "Rollout", "Random", "IG"),
        "SHAP is costly": lead(seconds, "Seconds", SHAP[0], "IG")
        | lead(seconds, "Seconds", SHAP[1], "IG"),
        "SHAP varies with the run": {"1 - Spearman over seeds, KernelSHAP": 1 - seeds[SHAP[1]]},
        "SHAP varies with the input's form": lead(
            inputs, "Spearman on similar inputs", "IG", *SHAP
        ),
        "SHAP varies with the background": {
            f"1 - Spearman over baselines, {name}": 1 - baselines[name] for name in SHAP
        },
    }
    yield study.findings(finding(*claim) for claim in claims.items())
    ranked = done["faithfulness"].summary().dropna(subset="higher_is_better")
    arrows = ranked.set_index("metric")["higher_is_better"].map({True: "↑", False: "↓"}).to_dict()
    yield study.means({f"{name} {arrow}": faithfulness(name) for name, arrow in arrows.items()})
    yield study.means(
        {
            "Seeds": seeds,
            "Inputs": inputs,
            "Baselines": baselines,
            "AUPRC": auprc,
            "F1": by_row(done["rationales"], "F1"),
            "Special share": share("special"),
            "Content enrichment": enrichment("content"),
            "Seconds": seconds,
            "Passes": cost("Cost", lambda found: found["forward"] + found["backward"]),
            "Peak MB": cost("Cost", lambda found: found["peak_bytes"] / 1e6),
        }
    )
    kept, tried = (stability("Inputs", lambda d, k=k: d[k])["IG"].sum() for k in ("kept", "edits"))
    yield f"{kept:.0f} of {tried:.0f} rewordings changed the ids and kept the prediction."


if __name__ == "__main__":
    study.main(
        report, __doc__, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", PRESETS
    )
