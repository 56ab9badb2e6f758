"""A GPU pays for each transfer and each launch, so neither may grow with a batch's rows."""

import runpy

import pytest

import mechattr as ma
from tests import tiny
from tests.experiments.helpers import EXPERIMENTS

COUNTING = runpy.run_path(str(EXPERIMENTS / "benchmarks" / "counting.py"))
Transfers, Launches = COUNTING["Transfers"], COUNTING["Launches"]


def pairs(model, count):
    prompts = [[10 + row, *range(30, 36)] for row in range(count)]
    return [model.example(ids, [7], foil=[8], counterfactual=ids[::-1]) for ids in prompts]


def soft(routing):
    def work(model, examples):
        metric = ma.PiSoftNS(grid=(0.3, 0.7), draws=len(examples), routing=routing)
        metric(model, ma.Random()(model, examples[0].without_foil()))

    return work


def attributed(method):
    return lambda model, examples: ma.attribute(model, method, examples)


WORK = {
    "score": lambda model, examples: model.score(examples),
    "read": lambda model, examples: model.read(examples, "z"),
    "gradients": lambda model, examples: model.gradients(examples, "z"),
    "generate": lambda model, examples: model.generate(examples, 3),
    "sample": lambda model, examples: model.generate(examples, 3, temperature=1),
    "Input x Gradient": attributed(ma.InputXGradient()),
    "IG": attributed(ma.IntegratedGradients(steps=2)),
    "Grad-ELLM": attributed(ma.GradELLM()),
    "Grad-ELLM, recommended": attributed(ma.GradELLM.recommended()),
    "GradLRP": attributed(ma.GradLRP()),
    "attention": attributed(ma.Attention()),
    "rollout": attributed(ma.Rollout()),
    "π-Soft": soft(ma.dynamic),
    "π-Soft, fixed": soft(ma.fixed),
    "Deletion": lambda model, examples: ma.evaluate(
        model, ma.attribute(model, ma.Random(), examples), [ma.Deletion(follow="readout")]
    ),
    "patching": lambda model, examples: ma.activation_patching(model, examples, ma.Site("z", 2)),
    "attribution patching": lambda model, examples: ma.attribution_patching(model, examples, "z"),
    "EAP-IG": lambda model, examples: ma.EAPIG(steps=2)(model, examples),
}


@pytest.mark.filterwarnings("ignore:.*completeness gap")
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_transfers_do_not_grow_with_the_rows_of_a_batch(work):
    model, counts = ma.Model(tiny.model("llama").hooked, batch_size=512), []
    for rows in (3, 3, 9):  # The first call also tries the shortcuts.
        examples = pairs(model, rows)
        with Transfers(model.weights) as transfers:
            work(model, examples)
        counts.append(transfers.count)
    assert counts[1] == counts[2] > 0


@pytest.mark.parametrize("name", ["score", "Input x Gradient", "Grad-ELLM", "GradLRP"])
def test_launches_do_not_grow_with_the_rows_of_a_batch(name):
    model, counts = ma.Model(tiny.model("llama").hooked, batch_size=512), []
    for rows in (3, 3, 9):
        examples = pairs(model, rows)
        with Launches(model.weights) as launches, Transfers(model.weights):
            WORK[name](model, examples)
        counts.append(launches.count)
    assert counts[1] == counts[2] > 0


def test_a_transfer_and_a_launch_for_each_row_are_seen(llama):
    with Launches(llama.weights) as launches, Transfers(llama.weights) as transfers:
        rows = llama.adapter.embedding[:5] * 2
        assert [float(row.sum()) for row in rows] == [float(row.sum()) for row in rows.cpu()]
    assert transfers.count == launches.count == 6
