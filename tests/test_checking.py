import copy

import pytest
import torch

import mechattr as ma
from mechattr.cli.main import main
from tests import tiny
from tests.adapters import table


def wrong(found):
    return {line.name for line in found.lines if line.status == "wrong"}


@pytest.mark.parametrize("name", table.NAMES)
def test_every_family_passes_as_the_manual_says(name):
    if not tiny.IS_BRIDGE and name in table.REFUSED_ON_3_9:
        with pytest.raises(ma.MechattrError, match="Upgrade TransformerLens"):
            tiny.model(name)
        return
    assert table.checked(name).passed, table.checked(name)
    assert not tiny.IS_BRIDGE or table.row(name) in table.PAGE.read_text().splitlines()


def test_a_refusal_cannot_hide_a_fault_in_a_plain_decoder():
    refused = {line.name for line in table.checked("llama").lines if line.status != "works"}
    assert refused == ({"router"} if tiny.IS_BRIDGE else {"router", "fused attention"})


def test_the_table_has_every_family():
    assert set(table.NAMES) == {
        *tiny.FAMILIES,
        *tiny.MORE_DECODERS,
        *tiny.MORE_CLASSIFIERS,
        *tiny.SEQ2SEQ,
    }


def test_another_weight_is_found_from_its_layer_on(llama):
    other = copy.deepcopy(tiny.pair("llama")[0])
    other.model.layers[2].mlp.down_proj.weight.data *= 1.5
    found = ma.check(llama, other)
    assert {"logits", "gradients", "mlp_out", "resid_post"} <= wrong(found)
    assert "Do not trust" in repr(found)


def test_a_site_that_holds_something_else_or_takes_no_edit_is_found():
    weights = tiny.pair("llama")[0]
    model = tiny.wrap(weights, "llama")
    points = model.adapter.points
    for layer in range(tiny.LAYERS):
        points[f"blocks.{layer}.mlp.hook_post"] = points[f"blocks.{layer}.hook_mlp_out"]
        # It is shown the value, and what it gives back is dropped.
        late = points[f"blocks.{layer}.attn.hook_v"]
        points[f"blocks.{layer}.attn.hook_v"] = deaf = torch.nn.Identity()

        def report(_, __, x, deaf=deaf):
            deaf(x.view(*x.shape[:2], 2, -1))

        report.__module__ = "transformers.fake"
        late.register_forward_hook(report)
    lines = {line.name: line for line in ma.check(model, weights).lines}
    assert "has the shape" in lines["post"].detail
    assert "An edit is off by 100" in lines["v"].detail
    assert lines["logits"].status == lines["k"].status == "works"


@tiny.needs_bridge
def test_on_a_hybrid_everything_works_or_is_refused():
    found = table.checked("qwen3_5")
    lines = found.frame().set_index("name")
    assert found.passed, found
    assert lines["status"][["generation", "gradients", "z"]].tolist() == ["works"] * 3
    assert "mixed with a gate" in lines["detail"]["q"]


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_half_precision_passes(name):
    weights, model = tiny.pair(name, torch.bfloat16)
    found = ma.check(model, weights)
    assert found.passed, found


def test_the_command(tmp_path, capsys, llama):
    assert main(["check", str(tiny.saved(tiny.pair("gpt2")[0], "gpt2", tmp_path))]) == 0
    printed = capsys.readouterr().out
    assert "works: tokens, logits, gradients, generation" in printed
    assert "refused: router. This model has no 'router' site" in printed
    with pytest.raises(ma.MechattrError, match="as `plain`"):
        ma.check(llama)
