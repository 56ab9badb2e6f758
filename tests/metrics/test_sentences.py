"""Coverage, RISE, MAS, top-k drop and LDS."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from mechattr.games.tokens import TokenGame
from tests import tiny
from tests.methods.helpers import SENTENCES, case, column, log_probs, overwritten, own


def scored(values, earlier=0.0, gold=SENTENCES[:2]):
    """The answer's scores on the three sentences of the prompt, and on the one before it."""
    model, example, runs = case("llama")[1:]
    example = model.example(example.prompt, example.output, gold=[text.strip() for text in gold])
    scores = torch.zeros(example.visible.shape, dtype=torch.float64)
    scores[0, runs[2][0]] = 50  # Another sentence's row, which is not explained.
    scores[-1, [first for first, _ in runs[:4]]] = torch.tensor([*values, earlier]).double()
    return ma.Attribution(example, scores)


@pytest.fixture
def additive(monkeypatch):
    """Removing a sentence costs the answer a fixed log-probability."""

    def plant(*costs):
        def values(self, masks):
            total = -((~masks).double() @ torch.tensor(costs).double())
            return torch.nn.functional.pad(total[:, None], (len(self.example.targets) - 1, 0))

        monkeypatch.setattr(TokenGame, "__call__", values)

    return plant


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        ((0.5, 0.5, 0), {}, 1),
        ((0.9, 0.1, 0), {}, 0),
        ((0.5, 0.1, 0.4), {}, 0.5),
        ((-5, 5, 0), {}, 1),
        ((0.75, 0.25, 0), {}, 0),
        ((0.9, 0.1, 0), {"form": "half"}, 0.5),
        ((0.5, 0.5, 0), {"form": "whole"}, 0),
        ((0.7, 0.3, 0), {"output": True}, 0.5),
        ((0.5, 0.5, 0), {"of": (0, 1)}, 0),
    ],
)
def test_coverage(llama, values, settings, expected):
    assert ma.Coverage(**settings)(llama, scored(values, earlier=1.0)).value == expected


def test_equal_scores_do_not_put_the_first_sentence_first(llama, additive):
    additive(6, 3, 1)
    prompt = "".join(SENTENCES[:3])
    examples = [llama.example(prompt, [answer]) for answer in range(40, 70)]
    equal = [ma.Attribution(e, torch.zeros(1, len(e.tokens))) for e in examples]
    assert {ma.TopKDrop(k=1)(llama, one).value for one in equal} == {6, 3, 1}


def test_the_worked_rise_and_mas(llama, additive):
    additive(6, 3, 1)
    rise = ma.RISE()(llama, scored((0.6, 0.3, 0.1)))
    assert rise.curve.tolist() == pytest.approx([1, 0.4, 0.1, 0])
    assert rise.value == pytest.approx(1 / 3)
    assert ma.RISE()(llama, scored((9, -2, -3))).value == rise.value
    assert ma.MAS()(llama, scored((60, 30, 10))).value == pytest.approx(1 / 3)
    assert ma.MAS()(llama, scored((0.9, 0.06, 0.04))).value == pytest.approx(0.45333, abs=1e-5)
    backwards = ma.MAS()(llama, scored((-1, 0, 1)))
    assert backwards.curve.tolist() == pytest.approx([1, 1, 1, 0])
    assert backwards.details["unclipped"] == pytest.approx((0.5 + 1.8 + 1.2) / 3)
    additive(6, -2, 6)
    assert ma.RISE()(llama, scored((3, 2, 1))).curve.tolist() == pytest.approx([1, 0.4, 0.4, 0])


def test_a_linear_model_gives_its_own_weights_an_lds_of_one(llama, additive):
    additive(6, 3, 1)
    assert ma.LDS()(llama, scored((6, 3, 1))).value == pytest.approx(1)
    assert ma.LDS()(llama, scored((-6, -3, -1))).value == pytest.approx(-1)
    drop = ma.TopKDrop()(llama, scored((1, 3, 2)))
    assert (drop.details["drops"], len(drop.flags)) == ([3, 10, 10], 1)


def test_what_is_undefined_is_nan_with_its_reason(llama, additive):
    def undefined(metric, attribution, message):
        with pytest.warns(ma.MechattrWarning, match=message):
            score = metric(llama, attribution)
        assert (math.isnan(score.value), score.undefined) == (True, 1)

    additive(6, 3, 1)
    undefined(ma.Coverage(), scored((0, 0, 0)), "all scores are 0")
    undefined(ma.Coverage(), scored((1, 2, 3), gold=()), "no gold")
    undefined(ma.MAS(), scored((0, -1, -2)), "no score is positive")
    undefined(ma.LDS(), scored((0, 0, 0)), "constant")
    additive(1, -2, 0)
    undefined(ma.RISE(), scored((3, 2, 1)), "no less likely")


@pytest.mark.filterwarnings("ignore:.*no less likely")
@pytest.mark.parametrize("part", ["output", "explained"])
def test_rise_equals_overwriting_the_ids_in_turn(decoder, part):
    plain, model, example, runs = case(decoder)
    example = model.example(example.prompt, model.generate(example.prompt, 4).targets)
    attribution = ma.Random()(model, example).by(ma.sentences, rows=False)
    order = [float(column(attribution, run)[-1]) for run in runs[:3]]
    tokens, totals = [example.tokens], []
    for at in np.argsort(order)[::-1]:
        gone = overwritten(model, example, runs[at])
        tokens.append(gone.where(gone != example.tokens, tokens[-1]))
    for ids in tokens:
        lp = own(example, log_probs(plain, example, ids))
        totals.append(float(lp.sum() if part == "output" else lp[-1]))
    r = np.minimum.accumulate(
        np.clip((np.array(totals) - totals[3]) / (totals[0] - totals[3]), 0, 1)
    )
    score = ma.RISE(of=-1, pool=False, scored=part, baseline="eos")(model, attribution)
    area = (r.sum() - r[0] / 2 - r[3] / 2) / 3 if totals[0] > totals[3] else math.nan
    assert score.details["drop"] == pytest.approx(totals[0] - totals[3], abs=1e-4)
    assert score.value == pytest.approx(area, abs=1e-4, nan_ok=True)


@given(st.permutations([1, 2, 3]))
def test_nothing_beats_leaving_one_out_at_k_1(values):
    model, metric = tiny.model("llama"), ma.TopKDrop(k=1)
    other = scored(values)
    leave_one_out = ma.Occlusion(units=ma.sentences, baseline="delete", readout="log_prob")
    best = leave_one_out(model, other.example)
    assert metric(model, best).value == pytest.approx(float(best.scores[-1, 1:4].max()), abs=1e-4)
    assert metric(model, other).value <= metric(model, best).value + 1e-5


def test_attributions_of_one_example_share_their_passes(llama):
    attributions = [scored(values) for values in itertools.permutations([1, 2, 3])]
    metrics, usage = (
        [ma.TopKDrop(k=1), ma.LDS(), ma.TopKDrop(k=2, baseline="eos")],
        llama.usage,
    )
    before = usage.forward
    table = ma.evaluate(llama, attributions, metrics)
    assert usage.forward - before == 2**3 + 4
    assert [[score.value for score in row] for row in table] == [
        pytest.approx([metric(llama, one).value for metric in metrics], abs=1e-4)
        for one in attributions
    ]
