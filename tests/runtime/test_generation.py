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
