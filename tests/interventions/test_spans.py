"""Attention to a span, cut and read, and edits that ask for their example's spans."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

PROMPTS = "The sky is blue and the grass", "a good movie , a dull film , blue food is"


def examples(model):
    return [model.example(one, " is", spans={"colour": "blue"}, readout="logit") for one in PROMPTS]


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_a_knockout_in_every_head_is_a_mask(family):
    weights, model = tiny.pair(family)
    found = model.under(ma.knock_out("pattern", keys="colour")).score(examples(model))
    for example, score in zip(examples(model), found, strict=True):
        ids = example.tokens[None, :-1]
        mask = torch.ones_like(ids)
        mask[0, slice(*example.spans["colour"])] = 0
        positions = torch.arange(ids.shape[1])[None]
        logits = weights(ids, attention_mask=mask, position_ids=positions).logits.detach()
        assert_close(score, logits[0, -1, example.targets[0]], atol=1e-4, rtol=1e-4)


def test_one_heads_row_is_cut_and_still_sums_to_one(llama):
    site, listed = ma.Site("pattern", 1, 2, positions=-1), examples(llama)
    cut = llama.under(ma.knock_out(site, keys="colour"))
    assert not cut.read(listed, site, keys="colour").any()
    assert float(cut.read(listed[0], site).sum()) == pytest.approx(1)
    other = ma.Site("pattern", 1, 3)
    assert_close(cut.read(listed[0], other), llama.read(listed[0], other))
    with pytest.raises(ma.MechattrError, match="nothing to attend to"):
        llama.under(ma.knock_out("pattern", keys=0)).score(listed)


def test_attention_to_a_span_is_read_over_prompts_of_any_length():
    weights, model = tiny.pair("llama")
    found = model.read(examples(model), ma.Site("pattern", 1, 2, positions=-1), keys="colour")
    for example, paid in zip(examples(model), found.flatten(), strict=True):
        pattern = weights(example.tokens[None, :-1], output_attentions=True).attentions[1].detach()
        assert_close(paid, pattern[0, 2, -1, slice(*example.spans["colour"])].sum())


@pytest.mark.parametrize("pointwise", [False, True])
def test_an_edit_gets_each_examples_own_spans(pointwise, llama):
    def blank(x, spans):
        x[:, spans["colour"]] = 0

    own = ma.Site("mlp_out", 0).edit(blank, pointwise=pointwise)
    built_in = ma.ablate(ma.Site("mlp_out", 0, positions="colour"))
    assert_close(*(llama.under(edit).score(examples(llama)) for edit in (own, built_in)))
