import copy
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from tests import tiny

FIXTURE = Path(__file__).parents[1] / "fixtures" / "attribution-v1.json"
FIXTURE_2 = FIXTURE.with_name("attribution-v2.json")


def contents(thing):
    if isinstance(thing, ma.Attribution | ma.Example):
        # A counterfactual points back at its example, and a stored readout is fixed.
        unstored = ("owner", "readout_is_default")
        return {key: contents(value) for key, value in vars(thing).items() if key not in unstored}
    return (thing.dtype, thing.tolist()) if isinstance(thing, torch.Tensor) else thing


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_round_trip_loses_nothing(tmp_path, name, dtype):
    model = tiny.model(name, dtype)
    options = {"spans": {"s": "cat"}, "gold": ["dog"], "counterfactual": "a cat", "id": "007"}
    attribution = ma.DeepLIFT()(model, tiny.example(model, "Grüße cat dog", **options))
    for saved in (attribution, attribution.by(ma.words)):
        saved.save(tmp_path / "a.json")
        assert contents(ma.Attribution.load(tmp_path / "a.json")) == contents(saved)
    assert [file.name for file in tmp_path.iterdir()] == ["a.json"]


def test_a_copy_keeps_a_counterfactual_that_can_be_scored(llama):
    example = llama.example("The sky is", " blue", counterfactual="The grass is")
    for copied in (copy.deepcopy(example), copy.copy(example)):
        assert llama.score(copied.counterfactual) == llama.score(example.counterfactual)
        assert llama.score(copied.counterfactual) != llama.score(copied)
    assert type(dataclasses.replace(example.counterfactual, id="new")) is ma.Example
    assert dataclasses.asdict(example)["counterfactual"]["text"] == "The grass is"


def test_twenty_by_five_scores_take_a_few_kilobytes(tmp_path, llama):
    ma.Random()(llama, llama.example(" cat" * 14, " dog" * 5)).save(tmp_path / "a.json")
    assert (tmp_path / "a.json").stat().st_size < 3000


def test_version_1_opens_whole():
    loaded = ma.Attribution.load(FIXTURE)
    example = loaded.example
    assert loaded.labels == ["<s>", "The", "sky", "is", "green"]
    assert loaded.scores.tolist() == [[0.5, -1.25, 2.0, 0.125, 0.0]]
    assert (loaded.method, loaded.checks, loaded.flags) == ("fixture", {"forward": 1}, ("a flag",))
    assert (example.prompt, example.output, example.id) == ("The sky is", " green", "007")
    assert (example.spans, example.gold, example.readout) == ({"noun": (2, 3)}, (2,), "log_prob")
    assert loaded.target_labels == ["green vs blue"]
    assert example.counterfactual.text == "The grass is"


def test_version_2_opens_whole():
    loaded = ma.Attribution.load(FIXTURE_2)
    example = loaded.example
    assert loaded.scores.tolist() == [[0.5, -1.25, 2.0, 0.125, 0.0]]
    assert (example.target_set, example.foil_set) == ((286, 285), (300, 301))
    assert (example.readout, example.cut_off) == ("log_odds", False)
    assert loaded.origin == {
        "name": "tiny",
        "revision": "abc",
        "dtype": "float32",
        "edits": [{"kind": "zero", "sites": ["Site('z', layers=[1], heads=[2])"], "digest": None}],
    }
    assert ma.Attribution.load(FIXTURE).origin is None


@pytest.mark.filterwarnings("ignore:The graph of")
def test_a_result_records_its_model_and_edits(llama):
    head = ma.Site("z", layers=1, heads=2)
    edited = llama.under(ma.ablate(head), ("blocks.0.hook_mlp_out", lambda x, hook: x))
    example = tiny.example(llama)
    made = [ma.Random()(edited, example).by(ma.words), ma.CAGE()(edited, example.reading("kl"))]
    for attribution in made:
        edits = [(edit["kind"], edit["sites"]) for edit in attribution.origin["edits"]]
        assert edits == [("zero", [repr(head)]), ("hook", ["blocks.0.hook_mlp_out"])]


def test_a_function_is_stored_by_name_and_cannot_be_rescored(llama, tmp_path):
    def seventh(logits):
        return logits[:, 7]

    saved = ma.Saliency()(llama, tiny.example(llama, readout=seventh))
    saved.save(tmp_path / "a.json")
    loaded = ma.Attribution.load(tmp_path / "a.json")
    assert loaded.scores.equal(saved.scores)
    assert "the function seventh" in ma.viz.tokens(loaded).to_html()
    for metric in (ma.Deletion(), ma.PiSoftNC.small(), ma.RISE(), lambda m, a: m.score(a.example)):
        with pytest.raises(ma.MechattrError, match="function 'seventh'.*only its name"):
            ma.evaluate(llama, [loaded], [metric])
    loaded.example = loaded.example.reading(seventh)
    deletion = ma.Deletion(follow="readout")
    assert deletion(llama, loaded).value == deletion(llama, saved).value


@pytest.mark.slow
def test_loading_needs_no_model_library():
    code = f"import mechattr, sys; mechattr.Attribution.load({str(FIXTURE)!r})"
    code += "; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4, "scores": "reshaped"}, "version 4, newer.*Upgrade"),
        ({"format": "other"}, "not a saved attribution"),
        ({"scores": [[1.0]]}, "damaged.*shape"),
        ({"scores": [[1.0], []]}, "damaged"),
        ({"scores": [[float("nan")] * 5]}, "damaged.*NaN"),
        ({"columns": {"labels": ["a"], "cuts": [0, 9]}}, "damaged.*units"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, change, message):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(FIXTURE.read_bytes()) | change))
    with pytest.raises(ma.MechattrError, match=message):
        ma.Attribution.load(tmp_path / "a.json")


@given(data=st.data())
def test_any_cut_or_lost_field_is_a_clear_error(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "torn.json"
    whole = data.draw(st.sampled_from([FIXTURE, FIXTURE_2])).read_bytes()
    content = json.loads(whole)
    part = data.draw(st.sampled_from([content, content["example"]]))
    del part[data.draw(st.sampled_from(sorted(part)))]
    for damaged in (
        whole[: data.draw(st.integers(0, len(whole) - 2))],
        json.dumps(content).encode(),
    ):
        file.write_bytes(damaged)
        with pytest.raises(ma.MechattrError, match="damaged"):
            ma.Attribution.load(file)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    attribution, file = ma.Attribution.load(FIXTURE), tmp_path / "a.json"
    for path, message in [(tmp_path, "is a folder"), (tmp_path / "no" / "a.json", "no folder")]:
        with pytest.raises(ma.MechattrError, match=message):
            attribution.save(path)
    with pytest.raises(ma.MechattrError, match="Cannot read"):
        ma.Attribution.load(file)
    file.write_text("old")

    def disk_full(path, data):
        path.write_text(data[:5].decode())
        if data:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(ma.MechattrError, match="No space left"):
        attribution.save(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
