"""The defaults on pretrained models, where the right answer is known."""

import re
import shlex

import pytest
import torch

import mechattr as ma
from mechattr.cli.main import main
from tests.real.conftest import CHAT, GPT2, pair

pytestmark = pytest.mark.real
PROMPT = "The Eiffel Tower is in the city of"
STORY = "Anna lives in Paris. The cat is black. Tom plays tennis."
REASONING = " Anna is in Paris. Paris is in France. So she speaks French."


def test_the_default_points_at_the_tower_and_depends_on_the_answer():
    model = pair(GPT2)[1]
    paris = ma.explain(model, PROMPT, max_tokens=1)
    words = paris.attribution.by(ma.words)
    assert paris.attribution.example.output == " Paris"
    assert [words.labels[at] for at in words.scores[0].topk(2).indices] == ["Eiffel", "Tower"]
    (finding,) = paris.verdict
    assert (finding.outcome, finding.specific) == ("better", True)
    assert (finding.evidence.words, finding.rivals[0]) == (("Eiffel", "Tower"), " London")
    banana = ma.explain(model, PROMPT, " banana", metrics=[]).attribution
    assert torch.corrcoef(torch.cat([paris.attribution.scores, banana.scores]))[0, 1] < 0.5


@pytest.mark.parametrize("word", ["The", "is", "in", "the", "city", "of"])
def test_a_wrong_top_word_is_refuted_and_the_missed_one_named(word):
    def wrong(model, example):
        scores = torch.zeros(1, len(example.tokens))
        scores[0, example.locate(word)[0]] = 1
        return ma.Attribution(example, scores)

    (finding,) = ma.explain(pair(GPT2)[1], PROMPT, " Paris", method=wrong).verdict
    assert (finding.outcome, finding.missed.words) == ("worse", ("Eiffel",))


def test_the_readmes_command_confirms_paris_and_says_that_a_comma_needs_no_prompt(capsys):
    assert main(["explain", PROMPT]) == 0
    out = capsys.readouterr().out
    assert re.search(r'"Paris" \(7%\) rests on "Eiffel Tower".\s+Confirmed', out)
    assert re.search(r'"," \(\d+%\) hardly depends on the prompt', out)


def test_the_evidence_of_a_chat_runs_again_in_transformers():
    (weights, model), ask = pair(CHAT), "What is the capital of Australia? Answer in a word."
    for finding in ma.explain(model, [{"role": "user", "content": ask}], " It is").verdict:
        ids = model.hooked.tokenizer.encode(finding.evidence.prompt, add_special_tokens=False)
        p = weights(torch.tensor([ids])).logits[0, -1].softmax(-1)
        (target,) = model.hooked.tokenizer.encode(finding.target, add_special_tokens=False)
        assert p[target].item() == pytest.approx(finding.evidence.after, rel=1e-2)


def test_the_recommended_method_on_a_plain_example_is_what_explain_gives():
    model = pair(GPT2)[1]
    direct = ma.GradLRP()(model, model.example(PROMPT, " Paris"))
    assert torch.equal(direct.scores, ma.explain(model, PROMPT, " Paris").attribution.scores)


@pytest.mark.parametrize("name", [GPT2, CHAT])
def test_integrated_gradients_adds_up_with_no_arguments(name):
    weights, model = pair(name)
    example = model.example("The capital of France is", " Paris")
    empty = example.tokens.masked_fill(example.user_text, model.hooked.tokenizer.encode(" ")[0])
    with torch.no_grad():
        p = weights(torch.stack([example.tokens, empty])).logits[:, -2].double().softmax(-1)
    own, start = p[:, example.targets[0]].logit()
    total = ma.IntegratedGradients()(model, example).scores.sum()
    assert float(total) == pytest.approx(float(own - start), rel=0.05)


def test_the_plain_logit_gives_a_banana_the_same_scores_and_is_flagged():
    with pytest.warns(ma.MechattrWarning, match="unrelated answers much the same scores"):
        found = ma.explain(pair(GPT2)[1], PROMPT, " banana", method=ma.GradELLM(), readout="logit")
    assert found.verdict[0].likeness > 0.95
    assert "Do not trust it" in str(found.verdict)


def test_greater_than_equals_the_sum_over_years():
    weights, model = pair(GPT2)
    years = [f"{year:02}" for year in range(100)]
    prompt = "The war lasted from the year 1732 to the year 17"
    later, earlier = ma.any_of(years[33:]), ma.any_of(years[:33])
    example = model.example(prompt, later, foil=earlier, readout="probability")
    p = weights(example.tokens[None, :-1]).logits[0, -1].softmax(-1)
    p = p[model.hooked.tokenizer.convert_tokens_to_ids(years)]
    assert float(model.score(example)) == pytest.approx((p[33:].sum() - p[:33].sum()).item(), 1e-3)
    assert model.score(example) > 0.5


def test_lrp_of_the_plain_logit_is_clipped_away_and_the_graph_says_so():
    model = pair(GPT2)[1]
    example = model.example(f"{STORY} The sky is grey.", REASONING, readout="logit")
    with pytest.warns(ma.MechattrWarning) as caught:
        ma.cage(model, example, ma.AttnLRP())
    assert any("discarded" in str(w.message) and "log_odds" in str(w.message) for w in caught)
    assert ma.cage(model, example.reading("log_odds"), ma.AttnLRP()).sources().argmax() == 0


def test_the_graph_command_does_not_favour_an_irrelevant_last_sentence(tmp_path):
    def credit(flags):
        command = f"graph '{STORY}' --target '{REASONING}' {flags} --out {tmp_path / 'a.json'}"
        assert main(shlex.split(command)) == 0
        return ma.Graph.load(tmp_path / "a.json").sources()

    assert credit("").argsort().tolist() == [2, 1, 0]
    assert credit("--model distilbert/distilgpt2").argmax() == 0
    assert credit("--model distilbert/distilgpt2 --method perturbation").argmax() == 0
    assert (
        credit("--model distilbert/distilgpt2 --method perturbation --baseline eos").argmax() == 2
    )


def test_an_answer_and_its_foil_are_each_read_after_their_own_tokens():
    model = ma.load("distilbert/distilgpt2")
    example = model.example(
        "She flew to", " San Francisco", foil=" Los Angeles", readout="log_prob"
    )
    assert float(model.score(example)) == pytest.approx(-1.04, abs=0.01)
