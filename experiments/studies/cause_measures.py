"""What the ground-truth study measures on prompts whose cause is known."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import known_causes
from known_causes import Row, example_of, truth

import mechattr as ma

Record = dict[str, Any]
DEPTHS = (0.25, 0.33, 0.5, 1.0)
SIMILARITIES: dict[str, dict[str, Any]] = {
    "cosine": {"similarity": "cosine"},
    "√attention": {"similarity": "attention"},
    "attention": {"similarity": "attention", "loosen": False},
}
RULES = ("gradient", "lrp")
CHOSEN = "Grad-ELLM, chosen"
# For a method of one backward pass, log_prob and probability only rescale log_odds's scores.
READOUTS = ("logit", "log_odds")
BY_READOUT = {
    "Grad-ELLM": ma.GradELLM(),
    "AttnLRP": ma.AttnLRP(),
    "GIM": ma.GIM(),
    "Saliency": ma.Saliency(),
    "Input x Gradient": ma.InputXGradient(),
}
OCCLUSION = ma.Occlusion(units=ma.words, baseline="neutral")
SHAPLEY = {
    "KernelSHAP": ma.KernelSHAP(units=ma.words, baseline="neutral", budget=128),
    "PartitionSHAP": ma.PartitionSHAP(units=ma.words, baseline="neutral"),
    "ProxySPEX": ma.ProxySPEX(units=ma.words, baseline="neutral", budget=128),
}
OTHERS = {
    "GIM, published": ma.GIM.published(),
    "AttnLRP, norm": ma.AttnLRP(norm=True),
    "GIM, norm": ma.GIM(norm=True),
    "Input x Gradient, norm": ma.InputXGradient(norm=True),
    "Occlusion, rivals": dataclasses.replace(OCCLUSION, readout="rivals"),
    "Occlusion, mean": ma.Occlusion(units=ma.words, baseline="mean"),
    "Attention": ma.Attention(),
    "Rarest word": known_causes.rarest_word,
    "Random": ma.Random(),
    "Known cause": known_causes.known_cause,
}
METRICS: dict[str, Any] = {
    "Necessity": ma.Necessity(baseline="neutral"),
    "π-Soft-NC": ma.PiSoftNC.small(),
    "π-Soft-NS": ma.PiSoftNS.small(),
    "π-Soft-NC, fixed": ma.PiSoftNC.small(ma.fixed),
    "π-Soft-NS, fixed": ma.PiSoftNS.small(ma.fixed),
    "Deletion": ma.Deletion(baseline="zero"),
    "Insertion": ma.Insertion(baseline="zero"),
    "Comprehensiveness": ma.Comprehensiveness(baseline="zero"),
    "Sufficiency": ma.Sufficiency(baseline="zero"),
}


def setting(rules: Any, similarity: str, depth: float) -> Any:
    return ma.GradELLM(rules=rules, depth=depth, **SIMILARITIES[similarity])


def _about(row: Row) -> Record:
    return {"row": row.id, "task": row.task}


def settings(model: Any, rows: Sequence[Row]) -> Iterator[Record]:
    """Every Grad-ELLM setting. One pass through all the layers serves every depth."""
    for row, rules, similarity in itertools.product(rows, RULES, SIMILARITIES):
        example = example_of(model, row).reading("log_odds")
        layers = setting(rules, similarity, 1.0).by_layer(model, example).scores
        for depth in DEPTHS:
            count = math.ceil(depth * layers.shape[1])
            found = truth(ma.Attribution(example, layers[:, -count:].sum(dim=1)))
            yield _about(row) | {"rules": rules, "similarity": similarity, "depth": depth, **found}


def pairings(chosen: Any, others: bool) -> dict[tuple[str, str], Any]:
    """The methods, by name and readout."""
    both = {CHOSEN: chosen, **BY_READOUT}
    found = {(name, readout): both[name] for name in both for readout in READOUTS}
    if others:
        found |= {(name, "log_odds"): method for name, method in OTHERS.items()}
    return found


def against_rivals(listed: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    return {(name, readout): listed[name] for name in listed for readout in ("log_odds", "rivals")}


def methods(
    model: Any, rows: Sequence[Row], listed: Mapping[tuple[str, str], Any]
) -> Iterator[Record]:
    for row in rows:
        example = example_of(model, row)
        for (name, readout), method in listed.items():
            found = truth(method(model, example.reading(readout)))
            yield _about(row) | {"method": name, "readout": readout, **found}


def specificity(model: Any, rows: Sequence[Row], chosen: Any) -> Iterator[Record]:
    listed = {
        (CHOSEN, "log_odds"): chosen,
        ("Grad-ELLM", "logit"): ma.GradELLM(),
        ("Grad-ELLM", "log_odds"): ma.GradELLM(),
        ("AttnLRP", "log_odds"): ma.AttnLRP(),
        ("Saliency", "log_odds"): ma.Saliency(),
    }
    for row, ((name, readout), method) in itertools.product(rows, listed.items()):
        likeness = ma.Specificity()(model, method, example_of(model, row).reading(readout)).value
        yield _about(row) | {"method": name, "readout": readout, "likeness": likeness}


def metrics(model: Any, rows: Sequence[Row], chosen: Any) -> Iterator[Record]:
    """Each metric's gain over the shuffle, for explanations that are right and wrong."""
    for seed, row in enumerate(rows):
        example = example_of(model, row).reading("log_odds")
        attributions = {
            "Known cause": known_causes.known_cause(model, example),
            CHOSEN: chosen(model, example),
            "Grad-ELLM, logit": ma.GradELLM(readout="logit")(model, example),
            "Random": ma.Random()(model, example),
            "Likeliest wrong": known_causes.likeliest_wrong(model, example),
        }
        for name, attribution in attributions.items():
            about = _about(row) | {"method": name, **truth(attribution)}
            for found in _gains(model, attribution, seed):
                yield about | found


def _gains(model: Any, attribution: Any, seed: int) -> Iterator[Record]:
    """A soft metric shuffles anew for every mask. The others get one shuffle, as in a run."""
    for name, metric in METRICS.items():
        start = time.perf_counter()
        own = metric(model, attribution)
        seconds = time.perf_counter() - start
        if hasattr(metric, "control"):
            control = metric.control(model, attribution)
        else:
            control = metric(model, attribution.shuffled(seed))
        sign = 1 if own.higher_is_better else -1
        gain = sign * (own.value - control.value)
        yield {"metric": name, "gain": gain, "score": sign * own.value, "seconds": seconds}
