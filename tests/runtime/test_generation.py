import copy

import pytest
import torch

import mechattr as ma
from tests import tiny

PROMPTS = ["Hi", "one two three four five six one two three four five six", "Yes", "a cat"]


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_batch_mates_change_nothing(decoder, temperature):
    model = tiny.model(decoder)
    together = model.generate(PROMPTS, max_tokens=5, temperature=temperature)
    alone = [model.generate(prompt, max_tokens=5, temperature=temperature) for prompt in PROMPTS]
    assert [e.tokens.tolist() for e in together] == [e.tokens.tolist() for e in alone]


def test_sampling_depends_on_its_seed_alone(llama):
    state = torch.get_rng_state()
    runs = [llama.generate("Hi", 8, temperature=1.0, seed=seed).targets for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert torch.get_rng_state().equal(state)


def test_samples_follow_the_tempered_distribution(llama):
    p = (llama.logits("Hi")[-1] / 0.5).softmax(-1)
    hits = [
        llama.generate("Hi", 1, temperature=0.5, seed=s).targets[0] == p.argmax()
        for s in range(200)
    ]
    assert sum(hits) / 200 == pytest.approx(float(p.max()), abs=0.1)


def test_eos_ends_the_output_and_is_a_target(llama):
    eos = llama.hooked.tokenizer.eos_token_id

    def end_at_position_2(logits, hook):
        logits[:, 2:, eos] += 100

    example = llama.under(("unembed.hook_out", end_at_position_2)).generate("Hi", max_tokens=9)
    assert example.target_labels[1:] == ("</s>",)
    assert example.output == example.target_labels[0]


@pytest.mark.parametrize("positions", [None, [-1], [1], "target", "colour"])
def test_an_edit_means_the_same_in_generation_and_under_teacher_forcing(decoder, positions):
    model, spans = tiny.model(decoder), {"colour": "blue"}
    vector = 3 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    steered = model.under(ma.steer(ma.Site("resid_pre", layers=1, positions=positions), vector))
    example = steered.generate("The sky is blue and", max_tokens=6, spans=spans)
    assert not steered.log_probs(example).allclose(model.log_probs(example))
    assert steered.logits(example)[example.read_positions].argmax(-1).tolist() == list(
        example.targets
    )


@pytest.mark.parametrize("name", ["llama", "t5", "bart"])
@pytest.mark.slow
def test_greedy_answers_follow_the_generation_config(name):
    weights = tiny.plain(name)
    weights.generation_config.forced_eos_token_id = None  # A limit cuts; it does not force EOS.
    plain = tiny.wrap(weights, name).generate(PROMPTS[1], 12).targets
    eos = [weights.config.eos_token_id, plain[2]]
    for settings in [
        {"repetition_penalty": 3.0},
        {"encoder_repetition_penalty": 9.0},
        {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [list(plain[:2])]},
        {"sequence_bias": [[[plain[1]], -20.0]]},
        {"suppress_tokens": [plain[3]]},
        {"begin_suppress_tokens": [plain[0]]},
        {"eos_token_id": eos, "min_new_tokens": 6},
        {"eos_token_id": eos, "min_length": 20 if name == "llama" else 6},
        {"exponential_decay_length_penalty": (2, 3.0)},
    ]:
        changed = copy.deepcopy(weights)
        changed.generation_config.update(**settings)
        model = tiny.wrap(changed, name)
        example = model.generate(PROMPTS[1], 12)
        n_start = len(model.processor.start)
        theirs = changed.generate(
            example.tokens[None, : example.n_prompt], max_new_tokens=12 + max(0, n_start - 1)
        )
        assert list(example.targets) == theirs[0, n_start or example.n_prompt :].tolist(), settings
        assert name != "llama" or example.targets != plain, settings


def test_a_setting_that_is_not_followed_is_refused():
    weights = tiny.plain("llama")
    weights.generation_config.guidance_scale = 2.0
    with pytest.raises(ma.MechattrError, match="sets guidance_scale"):
        tiny.wrap(weights, "llama").generate("Hi")


def test_sampling_keeps_to_the_top_k_and_the_top_p(llama):
    p, order = (llama.logits("Hi")[-1] / 0.3).softmax(-1).sort(descending=True)

    def drawn(**settings):
        examples = llama.generate(["Hi"] * 300, 1, temperature=0.3, **settings)
        return {example.targets[0] for example in examples}

    assert drawn(top_k=3) == set(order[:3].tolist())
    assert drawn(top_p=float(p[:4].sum()) - 1e-4) == set(order[:4].tolist())
    assert len(drawn()) > 5
    for settings in ({"top_k": 3}, {"temperature": 1, "top_k": 0}, {"temperature": 1, "top_p": 2}):
        with pytest.raises(ma.MechattrError, match="top_"):
            llama.generate("Hi", **settings)
