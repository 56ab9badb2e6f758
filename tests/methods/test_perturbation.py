import math

import pytest
import torch
import transformers
from torch.testing import assert_close

import mechattr as ma
from mechattr.methods.reagent import update
from mechattr.support.numbers import stream
from tests import brute_force, planted, tiny


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4, check_dtype=False)


def test_a_word_game_replaces_whole_words(family):
    weights, model = tiny.pair(family)
    example = tiny.example(model, "a hippo film")
    game = ma.token_game(model, example, units=ma.words, baseline=20)
    assert game.players == ["a", "hippo", "film"]
    ids = example.tokens.clone()
    ids[slice(*example.locate(" hippo"))] = 20
    ids[[p for p, label in enumerate(example.labels) if label == " "]] = example.tokens[
        [p for p, label in enumerate(example.labels) if label == " "]
    ]
    masks = [[1, 0, 1], [1, 1, 1]]
    embeddings = weights.get_input_embeddings()(torch.stack([ids, example.tokens]))
    close(game(masks), tiny.plain_values(weights, example, embeddings))


def test_deletion_closes_the_gap(family):
    model = tiny.model(family)
    example = tiny.example(model, "a good dull film")
    game = ma.token_game(model, example, ma.words, baseline="delete")
    target = example.targets[0] if example.is_classification else example.targets
    expected = model.score(
        [model.example(text, target, readout="logit") for text in ("a film", "a good film")]
    )
    close(game([[1, 0, 0, 1], [1, 1, 0, 1], [0, 0, 0, 0]])[:2].sum(dim=1), expected)


def test_shap_methods_equal_brute_force_for_every_target(family):
    model = tiny.model(family)
    example = tiny.example(model, "a dull film")
    game = ma.token_game(model, example, output=True)
    kernel = ma.KernelSHAP()(model, example)
    assert kernel.checks == {"exact": True, "forward": 2 ** len(game.players), "backward": 0}
    close(kernel.scores[:, game.columns], brute_force.shapley(game))
    partition = ma.PartitionSHAP()(model, example).scores[:, game.columns]
    for target, seen in enumerate(game.seen):
        tree = brute_force.balanced(range(seen))
        close(partition[target], brute_force.owen(game, tree)[target])


def test_shapley_on_forty_tokens_stays_within_its_budget(llama):
    example = llama.example(list(range(50, 90)), " cat dog")
    attribution = ma.KernelSHAP(budget=256)(llama, example)
    assert 200 < attribution.checks["forward"] <= 256
    game = ma.token_game(llama, example.reading("rivals"), None, output=True)
    ends = game([[0] * 41, [1] * 41])
    close(attribution.scores.sum(dim=1), ends[1] - ends[0])


@pytest.mark.filterwarnings("ignore:.*no probe stopped")
@pytest.mark.parametrize(
    "method",
    [ma.Occlusion, ma.KernelSHAP, ma.PartitionSHAP, lambda units: ma.ReAGent(units=units, steps=3)],
)
def test_players_can_be_words_sentences_or_named_spans(llama, method):
    spans = {"first": "hot>cold", "second": "up>down"}
    example = llama.example("hot>cold\nup>down\nin>", " cat dog", spans=spans)
    for units in (ma.words, ma.sentences, spans, ["second"]):
        attribution = method(units=units)(llama, example)
        assert attribution.labels == ma.Uniform()(llama, example).by(units).labels
        assert attribution.scores.shape == (2, len(attribution.labels))
        assert math.isfinite(ma.SoftNC(draws=1)(llama, attribution).value)
    assert attribution.scores.any(dim=0).tolist() == [
        label == "second" for label in attribution.labels
    ]


def test_one_pass_serves_all_targets(llama):
    example = llama.example("a dull film", " one two three four")
    assert ma.Occlusion(readout="log_odds")(llama, example).checks["forward"] == 3 + 3 + 1
    # One more finds the rivals.
    assert ma.Occlusion()(llama, example).checks["forward"] == 3 + 3 + 2


def test_a_missing_baseline_token_is_an_error(bert):
    with pytest.raises(ma.MechattrError, match="no eos token"):
        ma.Occlusion(baseline="eos")(bert, bert.example("a dull film"))


def test_reagent_moves_logits_by_the_log_odds_of_the_drop():
    moved = update(torch.tensor([0.5, 1.0]), torch.tensor([[True, False]] * 2))
    assert_close(moved[0], torch.tensor([1, -1]) * math.log(3))
    assert moved.isfinite().all()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_reagent_finds_the_token_that_decides(name):
    model, example, position = planted.case(name)
    attribution = ma.ReAGent(keep=1, top_k=1)(model, example)
    assert attribution.checks["converged"] == [True]
    assert attribution.scores[0].argmax() == position
    assert_close(attribution.scores.sum(), torch.tensor(1.0))


def test_reagent_flags_probes_that_never_stop_and_gives_one_token_everything(gpt2):
    unlikely = gpt2.example("a dull film", [int(gpt2.logits("a dull film")[-1].argmin())])
    with pytest.warns(ma.MechattrWarning, match="no probe stopped"):
        attribution = ma.ReAGent(steps=2)(gpt2, unlikely)
    assert attribution.checks["converged"] == [False]
    assert_close(attribution.scores.sum(), torch.tensor(1.0))
    assert ma.ReAGent()(gpt2, gpt2.example("Yes", " B")).scores.tolist() == [[1, 0]]


def test_a_masked_model_fills_in_across_vocabularies(tmp_path, llama):
    words = tiny.tokenizer_of("bert")
    filler = transformers.AutoModelForMaskedLM.from_config(tiny.config("bert"))
    filler.cls.predictions.bias.data[words.convert_tokens_to_ids("cat")] = 50
    filler.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    example, sampler = llama.example("a dull film", " is"), ma.MaskedLM(str(tmp_path))
    replaced = torch.tensor([[0, 0, 1, 0, 0], [0, 0, 1, 1, 0], [0] * 5]).bool()
    ids = sampler(llama, example, replaced, stream())
    assert llama.hooked.tokenizer.batch_decode(ids[:, 1:4]) == [
        "a cat film",
        "a cat cat",
        "a dull film",
    ]
    with pytest.warns(ma.MechattrWarning, match="no probe stopped"):
        assert ma.ReAGent(sampler=sampler, steps=2)(llama, example).scores.sum() == pytest.approx(1)
