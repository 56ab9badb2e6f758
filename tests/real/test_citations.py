"""Planted facts, which a real model can only know from the documents."""

import pytest

import mechattr as ma
from tests.real.conftest import CHAT, GPT2, pair

pytestmark = pytest.mark.real
FACT = "The code of the vault is 4417."
QUESTION = "What is the code of the vault? Be brief."
DOCUMENTS = {
    "sky": "The sky is blue. It rained on Monday.",
    "vault": f"The vault is old. {FACT} Nobody has a key.",
    "cats": "Cats sleep a lot. They like boxes.",
}


def passages(claim):
    return [(one.document, one.text) for one in claim.citations]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_planted_fact_is_cited_in_any_role(role):
    chat = [
        {"role": role, "content": "\n\n".join(DOCUMENTS.values())},
        {"role": "user", "content": QUESTION},
    ]
    (claim,) = ma.cite(pair(CHAT)[1], chat, DOCUMENTS, "The code is 4417.").claims
    assert passages(claim)[0] == ("vault", FACT)


@pytest.mark.filterwarnings("ignore:The graph of")
def test_the_other_methods_credit_a_system_message_too():
    model = pair(CHAT)[1]
    chat = [
        {"role": "system", "content": "The code is 4417. The sky is blue."},
        {"role": "user", "content": "What is the code? Be brief."},
    ]
    example = model.example(chat, "The code is 4417.")
    for method in (ma.ContextCite(), ma.ARCJSD(), ma.CAGE(), ma.AT2()):
        found = method(model, example).by(ma.sentences)
        assert found.labels[found.scores[0].argmax()] == "The code is 4417."


def test_a_fact_that_is_stated_twice_is_cited_twice():
    documents = DOCUMENTS | {"memo": f"Keep this safe. {FACT}"}
    (claim,) = ma.cite(pair(CHAT)[1], QUESTION, documents, "The code is 4417.").claims
    assert sorted(passages(claim)) == [("memo", FACT), ("vault", FACT)]
    assert claim.drop_together > 2 * sum(one.drop for one in claim.citations)


def test_a_claim_from_memory_rests_on_no_document():
    (claim, *_) = ma.cite(pair(CHAT)[1], "What is the capital of France?", DOCUMENTS).claims
    assert "Paris" in claim.text
    assert claim.outcome == "independent"


def test_a_model_with_no_chat_template_cites_each_clause():
    documents = ["Anna lives in Oslo.", "The cat is black.", "Tom lives in Lima."]
    answer = "Anna lives in Oslo and Tom lives in Lima."
    cited = ma.cite(
        pair(GPT2)[1], "Where do Anna and Tom live?", documents, answer, regenerate=True
    )
    assert [claim.citations[0].document for claim in cited.claims] == [0, 2]
    assert "Oslo" not in cited.answer_without_sources
    assert "\n" not in cited.answer_without_sources
