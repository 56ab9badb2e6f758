"""Integrated Gradients with no steps named."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.methods.integrated_gradients import refined
from tests import tiny


def steps_of(places, widths, heights):
    """A token for each smooth step of the readout. Its true score is that step's rise."""

    def probe(nodes):
        up = ((nodes[:, None] - torch.tensor(places)) / torch.tensor(widths)).sigmoid()
        values = (torch.tensor(heights) * up).sum(dim=1, keepdim=True)
        return values, (torch.tensor(heights) * up * (1 - up) / torch.tensor(widths))[:, None]

    return probe


@given(
    places=st.tuples(st.floats(0.1, 0.4), st.floats(0.6, 0.9)),
    widths=st.tuples(st.floats(1e-4, 1e-2), st.floats(1e-4, 1e-2)),
)
def test_steep_steps_are_found_even_where_their_errors_cancel(places, widths):
    heights = [5.0, -4.0]
    path = refined(steps_of(places, widths, heights), 1000, 1e-16)
    assert (path.scores[0] - torch.tensor(heights)).abs().sum() < 0.05 * 9.5
    assert float(path.gaps) <= 0.05
    assert len(path.nodes) < 200


def test_a_jump_is_refused_and_so_is_the_cap():
    with pytest.raises(ma.MechattrError, match="miss .* by 100%"):
        refined(steps_of([0.3], [1e-30], [1.0]), 1000, 1e-16)
    with pytest.raises(ma.MechattrError, match="after 19 steps.*name the `steps`"):
        refined(steps_of([0.3], [1e-4], [1.0]), 20, 1e-16)


@pytest.mark.parametrize("norm", [False, True])
def test_it_agrees_with_many_fixed_steps(family, norm):
    model = tiny.model(family)
    example = tiny.example(model, "a dull film", readout="log_odds")
    found = ma.IntegratedGradients(norm=norm)(model, example)
    fine = ma.IntegratedGradients(steps=300, norm=norm)(model, example)
    assert found.checks["relative_gap"] <= 0.05
    assert_close(
        torch.tensor(found.checks["rise"]), torch.tensor(fine.checks["rise"]), atol=1e-4, rtol=0
    )
    assert ((found.scores - fine.scores).abs().sum(1) < 0.1 * fine.scores.abs().sum(1)).all()


def test_a_grid_at_the_embeddings_adds_up_too(llama):
    example = llama.example("a dull film", " is good", foil=" one two three")
    rise = sum(ma.IntegratedGradients()(llama, example).checks["rise"])
    grid = ma.IntegratedGradients().grid(llama, example, "embed")
    assert float(grid.scores.sum()) == pytest.approx(rise, rel=0.05)
