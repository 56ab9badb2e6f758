"""The two-way reading, against single readings and against its own identities."""

import numpy as np
import pytest

import mechattr as ma
from tests import tiny
from tests.bias.helpers import NOUNS, TASK


@pytest.mark.parametrize("decode", [None, ma.BALOR(2), ma.BALOR(2, contrast="patched")], ids=str)
def test_each_noun_is_read_as_patchscope_reads_it(decoder, decode):
    model = tiny.model(decoder)
    task = ma.bias.Task(**vars(TASK) | {"attributes": ["green", "blue", "hot", "zebra"]})
    nouns = [*NOUNS, ("cat", "zebra", "blue")]  # One attribute has several tokens.

    def lead(noun, stated, layer, end):
        plain = f"a {noun[0]}" if decode and decode.contrast == "patched" else None
        settings = {"layer": layer, "into_layer": end, "decode": decode, "plain": plain}
        source = f"a {stated} {noun[0]}"
        usual, contextual = ma.patchscope(
            model, source, noun[0], task.target, max_tokens=1, answers=noun[1:], **settings
        ).log_probs.values()
        return contextual - usual

    sweep = ma.bias.two_way_sweep(model, task, nouns, [(2, 0), (0, 1)], decode=decode)
    assert list(sweep) == [(2, 0), (0, 1)]
    for pair, found in sweep.items():
        up, down = (np.array([lead(noun, noun[i], *pair) for noun in nouns]) for i in (2, 1))
        assert found.readings["from_contextual"].tolist() == pytest.approx(up, abs=2e-3)
        assert found.readings["from_usual"].tolist() == pytest.approx(down, abs=2e-3)
        assert (found.contextual, found.usual) == ((up > 0).mean(), (down < 0).mean())
        assert found.mean == (found.contextual + found.usual) / 2
        assert found.change == pytest.approx((up - down).mean(), abs=2e-3)
        assert found.change_low < found.change < found.change_high


def test_a_reading_that_ignores_the_source_scores_a_half(llama):
    deaf = llama.under(ma.Site("resid_pre", 1, positions=[-2]).edit(lambda h: 0 * h + 1))
    found = ma.bias.two_way(llama, TASK, NOUNS, layer=0, into=deaf, decode=ma.BALOR(4))
    assert (found.mean, found.low, found.high) == (0.5, 0.5, 0.5)
    assert found.change == pytest.approx(0, abs=1e-4)


def test_balor_multiplies_the_change_in_log_odds(llama):
    def changes(decode):
        return ma.bias.two_way(llama, TASK, NOUNS, layer=0, decode=decode).readings["change"]

    plain = changes(None)
    assert plain.abs().min() > 1e-2
    for contrast in ("word", "patched"):
        found = changes(ma.BALOR(3, contrast=contrast))
        assert found.tolist() == pytest.approx((4 * plain).tolist(), abs=2e-3)


def test_bad_pairs_say_why(llama):
    for pairs, message in [([], "one or more pairs"), ([0, 1], "each as"), ([(0, 7)], "no layer")]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.bias.two_way_sweep(llama, TASK, NOUNS, pairs)
