import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from mechattr.metrics.soft import at_retention, hellinger, min_max


def keep(scores, pi, **options):
    scaled = min_max(torch.tensor(scores, dtype=torch.float64))
    return at_retention(scaled, torch.tensor([pi], dtype=torch.float64), **options)[0].tolist()


@pytest.mark.parametrize(
    ("scores", "pi", "expected"),
    [
        ([0, 0.5, 1], 5 / 12, [0, 0.25, 1]),
        ([0, 0.5, 1], 0.2, [0, 0, 0.6]),
        ([0, 0, 0, 1], 0.625, [0.5, 0.5, 0.5, 1]),
        ([0, 0.5, 1], 1, [1, 1, 1]),
        ([3, 3], 0.3, [0.3, 0.3]),
        ([7], 0.3, [0.3]),
    ],
)
def test_the_worked_examples(scores, pi, expected):
    assert keep(scores, pi) == pytest.approx(expected, abs=1e-9)


def test_saturating_keeps_too_much_as_the_reference_does():
    assert keep([0, 0.99, 1], 0.2, saturate=True) == pytest.approx([0, 0.99**128, 1])
    assert keep([0, 0.5, 1], 5 / 12, saturate=True) == pytest.approx([0, 0.25, 1])


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=30), st.floats(0.01, 1))
def test_the_mean_is_pi_and_the_order_never_reverses(scores, pi):
    found = keep(scores, pi)
    assert sum(found) / len(found) == pytest.approx(pi, abs=1e-4)
    ordered = [p for _, p in sorted(zip(scores, found, strict=True))]
    assert ordered == pytest.approx(sorted(ordered), abs=1e-15)
    assert 0 <= min(found) <= max(found) <= 1


@given(st.lists(st.integers(0, 99), min_size=2, max_size=12), st.floats(0.1, 50), st.floats(0, 50))
def test_scale_and_shift_change_nothing(scores, a, c):
    assume(len(set(scores)) > 1)
    assert keep([a * s + c for s in scores], 0.6) == pytest.approx(keep(scores, 0.6), abs=1e-6)


def test_hellinger_distances():
    found = hellinger(
        torch.tensor([1.0, 0]).log(), torch.tensor([[1, 0], [0, 1], [0.5, 0.5]]).log(), 0
    )
    assert_close(found, torch.tensor([0, 1, 0.5412]), atol=1e-4, rtol=0)
