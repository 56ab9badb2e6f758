"""`ma.cite` against deletions in plain `transformers`, and its sources against the documents."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from mechattr.citations import cite
from mechattr.citations.documents import with_documents
from mechattr.core.units import clauses, text_of
from tests import tiny
from tests.citations.helpers import ANSWER, DOCUMENTS, QUESTION, roomy

BEGUN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A cat."}]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def plain_log_prob(name, prompt, answer):
    weights, model = roomy(name)
    ids = model.example([{"role": "user", "content": prompt}], answer)
    with torch.no_grad():
        log_probs = weights(ids.tokens[None]).logits[0].log_softmax(-1)
    return float(log_probs[ids.read_positions, list(ids.targets)].sum())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_with_every_source_confirmed_it_is_leave_one_out(name):
    documents = ["The sky is blue.\nSnow is cold.\nA cat.", "one two three."]
    prompt = "\n\n".join([*documents, QUESTION])
    cited = ma.cite(roomy(name)[1], QUESTION, documents, "Yes cat dog", shortlist=9)
    whole = plain_log_prob(name, prompt, "Yes cat dog")
    pieces = ["The sky is blue.\n", "Snow is cold.\n", "A cat.", "one two three."]
    drops = {
        piece.strip(): whole - plain_log_prob(name, prompt.replace(piece, ""), "Yes cat dog")
        for piece in pieces
    }
    frame = cited.frame(tested=True)
    assert dict(zip(frame["text"], frame["drop"], strict=True)) == pytest.approx(drops, abs=1e-3)
    assert frame["text"].tolist() == sorted(drops, key=drops.get, reverse=True)
    assert frame["rank"].tolist() == [1, 2, 3, 4]
    alone = whole - plain_log_prob(name, QUESTION, "Yes cat dog")
    assert cited.claims[0].drop_without_documents == pytest.approx(alone, abs=1e-3)


SENTENCES = [
    "The sky is blue.",
    "Snow is cold!",
    "é ü 漢字。",
    "1889 was hot.",
    "A cat",
    "(dog) B.",
]
SPACES = st.sampled_from([" ", "  ", "\n", "\r\n", "\n\n"])
TEXTS = st.lists(st.tuples(st.sampled_from(SENTENCES), SPACES), min_size=1, max_size=3).map(
    lambda pairs: "".join(sentence + space for sentence, space in pairs)
)


@given(st.lists(TEXTS, min_size=1, max_size=3), st.sampled_from(["system", "user", "tool", None]))
def test_each_source_is_the_same_text_in_its_document_and_in_the_prompt(texts, role):
    model, documents = roomy("llama")[1], {n: f"Note {n}: {t}" for n, t in enumerate(texts)}
    chat = [{"role": "user", "content": QUESTION}]
    if role:
        spaced = "\n--\n".join(" ".join(text.split()) for text in documents.values())
        chat.insert(0, {"role": role, "content": spaced})
    example, sources = with_documents(model.processor, chat, documents)
    assert example.prompt.count("Note 0") == 1
    for name, text in documents.items():
        own = [one for one in sources if one.document == name]
        quoted = [text[slice(*one.characters)] for one in own]
        assert "".join("".join(quoted).split()) == "".join(text.split())
        assert [text_of(example, one.positions).split() for one in own] == [
            q.split() for q in quoted
        ]


def test_a_document_that_another_quotes_or_repeats_has_its_own_place():
    documents = {"long": "Snow is cold. A cat.", "short": "A cat.", "again": "A cat."}
    _, sources = with_documents(roomy("llama")[1].processor, QUESTION, documents)
    assert [one.document for one in sources] == ["long", "long", "short", "again"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Anna is in Paris and Tom is in Rome.", ["Anna is in Paris", "and Tom is in Rome."]),
        ("Salt and pepper are on the table. Yes.", ["Salt and pepper are on the table.", "Yes."]),
        ("It opened on May 6, 1889 to the public.", ["It opened on May 6, 1889 to the public."]),
        ("He was born in Rome, which is in Italy.", ["He was born in Rome,", "which is in Italy."]),
    ],
)
def test_claims_are_clauses(text, expected):
    assert [text[start:end].strip() for start, end in clauses(text)] == expected


def test_claims_may_be_named_and_are_sought_in_the_answer_alone():
    cited = ma.cite(roomy("llama")[1], QUESTION, DOCUMENTS, f" {ANSWER}", claims=["cold", "blue"])
    assert [cited.answer[c.start : c.end] for c in cited.claims] == ["blue", "cold"]


class Stated:
    """In the place of the model's passes: the claim loses 9 nats once all the `copies` are gone."""

    everything = frozenset(range(9))

    def __init__(self, *copies):
        self.copies = set(copies)

    def drop(self, claim, deleted):
        return 9.0 * (self.copies <= set(deleted)) + 0.01 * len(deleted)

    def is_said_anyway(self, claim):
        return False


@pytest.mark.parametrize(
    ("copies", "expected"),
    [({4}, {4}), ({0, 1}, {0, 1}), ({0, 2}, {0, 2}), ({0, 1, 2}, {0, 1, 2}), ({7, 8}, set())],
)
def test_a_fact_that_is_stated_again_is_cited_each_time_and_nothing_else_is(copies, expected):
    game = Stated(*copies)
    tested = {n: cite.Citation(0, 0, 0, "", -n, game.drop(0, [n])) for n in range(6)}
    assert cite._confirmed(game, 0, tested) == expected


def test_what_the_model_says_with_no_documents_does_not_rest_on_them():
    model = roomy("llama")[1]
    said = model.generate([{"role": "user", "content": "Hi"}], max_tokens=1).output
    (claim,) = ma.cite(model, "Hi", DOCUMENTS, said).claims
    assert (claim.outcome, claim.citations) == ("independent", ())
    assert "does not depend on the documents" in claim.finding


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize(
    "method", [ma.Attention(), ma.AttnLRP(), ma.ARCJSD(), ma.ContextCite(), ma.AT2(steps=5)]
)
def test_any_method_shortlists_by_its_scores_for_each_claim(method):
    model = roomy("llama")[1]
    every = ma.cite(model, QUESTION, DOCUMENTS, ANSWER, method=method, shortlist=9)
    few = ma.cite(model, QUESTION, DOCUMENTS, ANSWER, method=method, shortlist=1)
    scores = every.frame(tested=True).set_index("text").groupby("claim")["score"]
    assert len(scores) == 2
    assert set(few.frame(tested=True)["text"]) == set(scores.idxmax())


def test_by_default_a_sentence_with_the_claims_words_is_tested_whatever_the_gradient_says():
    documents = ["one two three.\n" * 4, "Snow is cold.", "four five six.\n" * 4]
    for claim, expected in [("cold Snow", "Snow is cold."), ("five", "four five six.")]:
        cited = ma.cite(roomy("llama")[1], QUESTION, documents, claim, shortlist=2)
        assert expected in set(cited.frame(tested=True)["text"])


def test_it_answers_again_without_what_it_cited(monkeypatch):
    model = roomy("llama")[1]
    monkeypatch.setattr(cite, "_confirmed", lambda *_: {0})
    given = {"shortlist": 9, "regenerate": True, "max_tokens": 4}
    cited = ma.cite(model, QUESTION, ["A cat.\nThe sky is blue."], ANSWER, **given)
    chat = [{"role": "user", "content": f"The sky is blue.\n\n{QUESTION}"}]
    assert cited.answer_without_sources == model.generate(chat, 4).output.strip()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"documents": "The sky is blue."}, "as a list of texts"),
        ({"documents": []}, "as a list of texts"),
        ({"documents": ["A cat.", " \n"]}, "document 1 is empty"),
        ({"documents": {"a": b"A cat."}}, "'a' is a bytes"),
        ({"prompt": f"{DOCUMENTS['sky']} Why?"}, "some of the documents, but not 'snow'"),
        ({"prompt": "The sky is blue. Why?", "documents": ["The sky is blue. Hi."]}, "most of"),
        ({"prompt": [{"role": "system", "content": "Hi"}]}, "no user's message"),
        ({"prompt": BEGUN, "documents": ["A cat."]}, "begins the answer with it"),
        ({"prompt": " "}, "not empty"),
        ({"answer": ""}, "not empty"),
        ({"claims": [" "]}, "' ' occurs 0 times"),
        ({"claims": ["green"]}, "'green' occurs 0 times"),
        ({"claims": ["The sky", "sky is"]}, "overlaps"),
        ({"shortlist": 0}, "1 sentence or more"),
        ({"documents": ["A cat. " * 999]}, "context holds"),
        ({"model": "bert"}, "classifier"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    given = {"prompt": QUESTION, "documents": DOCUMENTS, "answer": ANSWER} | changes
    model = tiny.model("bert") if given.pop("model", None) else roomy("llama")[1]
    with pytest.raises(ma.MechattrError, match=message):
        ma.cite(model, **given)


@pytest.mark.parametrize("documents", [DOCUMENTS, list(DOCUMENTS.values())])
def test_a_saved_result_is_whole(documents, tmp_path):
    cited = ma.cite(roomy("llama")[1], QUESTION, documents, ANSWER)
    cited.save(tmp_path / "c.json")
    loaded = ma.Citations.load(tmp_path / "c.json")
    assert loaded == cited
    assert loaded.question == QUESTION
    for line in loaded.frame(tested=True).itertuples():
        assert documents[line.document][line.start : line.end] == line.text


def test_version_1_opens(tmp_path):
    cited = ma.Citations.load(FIXTURES / "citations-v1.json")
    first, *_ = cited.claims
    assert (first.outcome, first.citations[0].document) == ("cited", "vault")
    assert first.citations[0].text == "The code of the vault is 4417."
    assert first.drop_together > math.log(2)
    data = json.loads((FIXTURES / "citations-v1.json").read_text())
    for change, message in (({"version": 2}, "newer"), ({"answer": "No."}, "damaged")):
        (tmp_path / "c.json").write_text(json.dumps(data | change))
        with pytest.raises(ma.MechattrError, match=message):
            ma.Citations.load(tmp_path / "c.json")
