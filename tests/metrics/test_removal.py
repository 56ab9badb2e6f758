import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from mechattr.metrics.base import ranks
from mechattr.support.numbers import stream
from tests import planted, tiny


def test_the_worked_example(gpt2):
    example, held = gpt2.example(" one two three", " B"), []
    assert example.n_prompt == 3

    def sum_of_kept_weights(logits, hook):
        p = held.pop()[0, :3].any(dim=1).float() @ torch.tensor([0.5, 0.3, 0.2])
        logits[:] = -1e9
        logits[..., example.targets[0]], logits[..., 0] = (p + 1e-30).log(), (1 - p + 1e-30).log()

    model = gpt2.under(
        ("hook_embed", lambda x, hook: held.append(x)), ("unembed.hook_out", sum_of_kept_weights)
    )
    truth = ma.Attribution(example, [[3, -1, -2, 0]])
    metrics = [
        ma.Deletion(baseline="zero"),
        ma.Insertion(baseline="zero"),
        ma.Comprehensiveness(baseline="zero", fractions=[0.6]),
        ma.Sufficiency(baseline="zero", fractions=[0.6]),
    ]
    assert [metric(model, truth).value for metric in metrics] == pytest.approx([0.4, 0.6, 0.8, 0.2])
    assert ma.Comprehensiveness(baseline="zero")(model, truth).value == pytest.approx(
        (4 * 0.5 + 0.8) / 5
    )


@pytest.mark.parametrize("baseline", ["neutral", "delete"])
def test_insertion_of_a_ranking_is_deletion_of_its_reverse(family, baseline):
    model = tiny.model(family)
    attribution = ma.Random()(model, tiny.example(model))
    reverse = ma.Attribution(attribution.example, -attribution.scores)
    inserted, deleted = (
        ma.Insertion(baseline=baseline)(model, attribution),
        ma.Deletion(baseline=baseline)(model, reverse),
    )
    assert inserted.value == pytest.approx(deleted.value, rel=1e-4)
    assert float(deleted.curve[0]) == pytest.approx(
        float(model.log_probs(attribution.example).exp().mean()), rel=1e-4
    )


def test_a_classifier_masks_words_and_keeps_cls_and_sep(bert):
    example = bert.example("a hippo film", foil=None)
    scores = ma.Attribution(
        example, [[9.0 if i in (0, 2) else 0.0 for i in range(len(example.tokens))]]
    )
    found = ma.Comprehensiveness(fractions=[0.01])(bert, scores.by(ma.words))
    masked = "a " + "[MASK] " * (len(example.tokens) - 4) + "film"
    p = [bert.logits(text)[0].softmax(-1)[example.targets[0]] for text in ("a hippo film", masked)]
    assert found.value == pytest.approx(float(p[0] - p[1]), abs=1e-6)


@given(st.integers(1, 300))
def test_steps_cover_the_text_and_fractions_round_up_exactly(n):
    counts = ma.Deletion().counts(n)
    assert (counts[0], counts[-1], len(counts)) == (0, n, min(n, 20) + 1)
    assert counts.diff().min() >= max(1, counts.diff().max() - 1)
    assert ma.Sufficiency(fractions=[0.07, 0.1]).counts(n).tolist() == [
        -(-7 * n // 100),
        -(-n // 10),
    ]


def test_ties_do_not_go_by_position():
    firsts = {int(ranks(torch.tensor([0.0, 1, 1, 1]), stream(seed)).argmin()) for seed in range(30)}
    assert firsts == {1, 2, 3}


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize(
    "metric",
    [
        ma.SoftNC(),
        ma.SoftNS(),
        ma.PiSoftNC.small(),
        ma.PiSoftNS.small(),
        ma.PiSoftNC.small(ma.fixed),
        ma.PiSoftNS.small(ma.fixed),
        ma.Deletion(),
        ma.Insertion(),
        ma.Comprehensiveness(),
        ma.Sufficiency(),
        ma.AUPRC(),
        ma.TokenF1(),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_the_planted_truth_beats_its_shuffle_and_its_reverse(name, metric):
    model, example, position = planted.case(name)
    scores = 0.1 * ma.Random()(model, example).scores
    scores[0, position] = 1
    truth, reverse = (ma.Attribution(example, s * example.visible) for s in (scores, 1 - scores))
    shuffles = [truth.shuffled(seed) for seed in range(4)]
    best, worst, *shuffled = (
        row[0] for row in ma.evaluate(model, [truth, reverse, *shuffles], [metric])
    )
    sign = 1 if best.higher_is_better else -1
    assert sign * (best.value - worst.value) > 0.05
    assert sign * (best.value - sum(map(float, shuffled)) / 4) > 0.05
