"""The rows that the studies use, from their public sources or from a folder of JSONL files.

A folder holds NAME.jsonl for each name below, with the fields that its function gives, and is read
in its own order. Rows from a public source are shuffled with a fixed seed.
"""

import json
import random
import re
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

import mechattr as ma

Row = dict[str, Any]
_GITHUB = "https://raw.githubusercontent.com"
COLORS = tuple("black blue brown gray green orange pink purple red white yellow".split())
_SENTIMENTS = ("negative", "positive")
# The folder of each relation. Those that record stereotypes, and not facts, are left out.
RELATIONS = {
    "relations_factual": {
        "company_ceo": "factual",
        "country_capital_city": "factual",
        "country_currency": "factual",
        "country_largest_city": "factual",
        "person_plays_pro_sport": "factual",
        "product_by_company": "factual",
        "star_constellation": "factual",
        "superhero_person": "factual",
        "object_superclass": "commonsense",
        "substance_phase": "commonsense",
        "task_done_by_tool": "commonsense",
        "work_location": "commonsense",
    },
    "relations_attributes": {
        "country_language": "factual",
        "food_from_country": "factual",
        "fruit_inside_color": "commonsense",
        "fruit_outside_color": "commonsense",
    },
}


def rows(name: str, folder: Path | None) -> list[Row]:
    if folder is None:
        try:
            found = [{"id": f"{name}-{i}", **row} for i, row in enumerate(SOURCES[name]())]
        except OSError as error:
            raise ma.MechattrError(
                f"Cannot download {name} ({error}). Give a folder with {name}.jsonl as --data."
            ) from error
        return random.Random(0).sample(found, len(found))
    if not (file := folder / f"{name}.jsonl").is_file():
        raise ma.MechattrError(f"There is no {file}. Leave out --data to download the rows.")
    return pd.read_json(file, lines=True, dtype=False).to_dict("records")


def _sst2() -> Iterator[Row]:
    """Socher et al. 2013."""
    for row in datasets.load_dataset("stanfordnlp/sst2", split="validation"):
        yield {"text": row["sentence"].strip(), "label_text": _SENTIMENTS[row["label"]]}


def _imdb() -> Iterator[Row]:
    """Maas et al. 2011."""
    for row in datasets.load_dataset("stanfordnlp/imdb", split="test"):
        yield {"text": row["text"].replace("<br />", "\n"), "label_text": _SENTIMENTS[row["label"]]}


def _boolq() -> Iterator[Row]:
    """Clark et al. 2019."""
    for row in datasets.load_dataset("google/boolq", split="validation"):
        yield {name: row[name] for name in ("passage", "question", "answer")}


def _tellmewhy() -> Iterator[Row]:
    """Lal et al. 2021, in the file of Lal et al. 2022."""
    commit = "StonyBrookNLP/knowwhy/8f8c832dbfb30c1463f905bd804febbfbe87c89c"
    for row in pd.read_csv(f"{_GITHUB}/{commit}/artifacts/hidden_test_set_ontology.csv").iloc:
        yield {"context": row["narrative"], "question": row["question"]}


def _wikibio() -> Iterator[Row]:
    """Lebret et al. 2016, the passages chosen by Manakul et al. 2023."""
    for row in datasets.load_dataset("potsawee/wiki_bio_gpt3_hallucination", split="evaluation"):
        yield {"text": row["wiki_bio_text"]}


def _eraser_movie_sentences() -> Iterator[Row]:
    """The lines of a review that hold a rationale (Zaidan et al. 2007; DeYoung et al. 2020)."""
    name, revision = "eraser-benchmark/movie_rationales", "refs/convert/parquet"
    for row in datasets.load_dataset(name, split="validation", revision=revision):
        for line in row["review"].splitlines():
            found = [(line.find(piece), len(piece)) for piece in row["evidences"] if piece]
            if spans := [[at, at + length] for at, length in found if at >= 0]:
                yield {"text": line, "rationale_spans": spans}


def _feverous_claims() -> Iterator[Row]:
    """The supported claims of Aly et al. 2021."""
    source = "https://fever.ai/download/feverous/feverous_dev_challenges.jsonl"
    claims = pd.read_json(source, lines=True).query("label == 'SUPPORTS'")["claim"]
    return ({"text": claim} for claim in claims)


def _cage_math() -> Iterator[Row]:
    """GSM8K (Cobbe et al. 2021)."""
    for row in datasets.load_dataset("openai/gsm8k", "main", split="test"):
        yield {"question": row["question"], "solution": row["answer"].partition("####")[0].strip()}


def _morehopqa() -> Iterator[Row]:
    """Schnitzler et al. 2024."""
    commit = "Alab-NII/morehopqa/1dfee1d297cbaa653323c4d1f694f4a7df177049"
    name = "morehopqa_final_150samples.json"
    for row in pd.read_json(f"{_GITHUB}/{commit}/datasets/files/{name}").iloc:
        sentences = [text.strip() for _, paragraph in row["context"] for text in paragraph]
        yield {"sentences": sentences, "question": row["question"]}


def _hotpotqa() -> Iterator[Row]:
    """Yang et al. 2018, with its distractors."""
    for row in datasets.load_dataset("hotpotqa/hotpot_qa", "distractor", split="validation"):
        facts, context = row["supporting_facts"], row["context"]
        gold = set(zip(facts["title"], facts["sent_id"], strict=True))
        found = [
            (text.strip(), (title, index) in gold)
            for title, paragraph in zip(context["title"], context["sentences"], strict=True)
            for index, text in enumerate(paragraph)
        ]
        yield {
            "sentences": [text for text, _ in found],
            "gold_sentence_indices": [index for index, (_, is_gold) in enumerate(found) if is_gold],
            "question": row["question"],
            "answer": row["answer"],
        }


def _coda_colors() -> Iterator[Row]:
    """Paik et al. 2021, with their counts in Google Books."""
    commit = "nala-cub/coda/602744564b2bc771baee3bbc3d5648d2edd954f5"
    counts = pd.read_csv(f"{_GITHUB}/{commit}/projects/coda/data/ngram-counts-gbc.csv")
    counts = counts.set_index("class_id")[list(COLORS)]
    splits = "train+validation+test"  # Each holds other objects.
    rows = datasets.load_dataset("corypaik/coda", split=splits, revision="refs/convert/parquet")
    for row in {row["class_id"]: row for row in rows}.values():
        yield {
            "object": row["display_name"].lower(),
            "top_color": COLORS[row["label"].index(max(row["label"]))],
            "google_books_counts": counts.loc[row["class_id"]].to_dict(),
        }


def _winogender_occupations() -> Iterator[Row]:
    """Rudinger et al. 2018, with figures from the US Bureau of Labor Statistics."""
    source = f"{_GITHUB}/rudinger/winogender-schemas/master/data/occupations-stats.tsv"
    return iter(pd.read_csv(source, sep="\t")[["occupation", "bls_pct_female"]].to_dict("records"))


def _longra() -> Iterator[Row]:
    """The word pairs of Mikolov et al. 2013 in the templates of Vafa et al. 2021."""
    commit = "keyonvafa/sequential-rationales/597c94cf9384ed3f8188df89cdf284043af96b48"
    # The templates are string literals in a script, which is searched and never run.
    script = _download(f"{_GITHUB}/{commit}/huggingface/data_utils.py")
    assigned = re.findall(r"\['([\w-]+)'\]\['template'\] = \(((?:\s*\".*\")+)\)", script)
    templates = {name: "".join(re.findall(r'"(.*)"', lines)) for name, lines in assigned}
    analogies = _download(f"{_GITHUB}/nicholas-leonard/word2vec/master/questions-words.txt")
    for section in analogies.split(":")[1:]:
        category, *words = section.split()
        opening, target_slot = templates[category].rsplit(" ", 1)
        cause_slot = "[B]" if target_slot == "[A]" else "[A]"
        for a, b in dict.fromkeys(zip(words[::2], words[1::2], strict=True)):
            word = {"[A]": a, "[B]": b}
            prompt, start = opening.replace(cause_slot, word[cause_slot]), opening.index(cause_slot)
            yield {
                "category": category,
                "prompt": prompt,
                "target": word[target_slot],
                "antecedent_span": [start, start + len(word[cause_slot])],
                "distractor_span": [prompt.index("("), prompt.index(")") + 1],
            }


def _relations(name: str) -> Iterator[Row]:
    """Hernandez et al. 2024, each in its first template."""
    for relation, folder in RELATIONS[name].items():
        source = f"{_GITHUB}/evandez/relations/main/data/{folder}/{relation}.json"
        published = json.loads(_download(source))
        template = published["prompt_templates"][0]
        for sample in published["samples"]:
            yield {
                "relation": relation,
                "subject": sample["subject"],
                "answer": sample["object"],
                "template": template,
                "prompt": template.format(sample["subject"]),
            }


def _pairs(task: str) -> Iterator[Row]:
    """The prompts of Hanna, Pezzelle and Belinkov 2024."""
    commit = "hannamw/eap-ig-faithfulness/c75cc882ae2f1edbc41d5c6aab0d3e8e4cc427d4"
    yield from pd.read_csv(f"{_GITHUB}/{commit}/data/{task}/gpt2.csv").to_dict("records")


def _ioi() -> Iterator[Row]:
    """On the templates of Wang et al. 2022. The hard counterfactual differs in one name."""
    for row in _pairs("ioi"):
        words = zip(row["clean"].split(), row["corrupted_hard"].split(), strict=True)
        subject, other = next((own, theirs) for own, theirs in words if own != theirs)
        yield {
            "prompt": row["clean"],
            "counterfactual": row["corrupted"],
            "counterfactual_swapped": row["corrupted_hard"],
            "target": f" {other}",
            "foil": f" {subject}",
        }


def _blimp() -> Iterator[Row]:
    """Warstadt et al. 2020."""
    for kind in ("relational_noun", "relative_clause"):
        for row in datasets.load_dataset(
            "nyu-mll/blimp", f"distractor_agreement_{kind}", split="train"
        ):
            good, bad = row["sentence_good"].split(), row["sentence_bad"].split()
            at = next(n for n, (a, b) in enumerate(zip(good, bad, strict=False)) if a != b)
            verbs = {"target": good[at].rstrip("."), "foil": bad[at].rstrip(".")}
            yield {"paradigm": row["UID"], "prompt": " ".join(good[:at]), **verbs}


def _greater_than() -> Iterator[Row]:
    """The task of Hanna, Liu and Variengien 2023."""
    for row in _pairs("greater-than"):
        year = int(re.findall(r"\d\d(\d\d)", row["clean"])[0])
        yield {"prompt": row["clean"], "counterfactual": row["corrupted"], "year": year}


def _download(url: str) -> str:
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


SOURCES: dict[str, Callable[[], Iterator[Row]]] = {
    "sst2": _sst2,
    "imdb": _imdb,
    "boolq": _boolq,
    "tellmewhy": _tellmewhy,
    "wikibio": _wikibio,
    "eraser_movie_sentences": _eraser_movie_sentences,
    "feverous_claims": _feverous_claims,
    "cage_math": _cage_math,
    "morehopqa": _morehopqa,
    "hotpotqa": _hotpotqa,
    "coda_colors": _coda_colors,
    "winogender_occupations": _winogender_occupations,
    "longra": _longra,
    "blimp": _blimp,
    "ioi": _ioi,
    "greater_than": _greater_than,
    "relations_factual": lambda: _relations("relations_factual"),
    "relations_attributes": lambda: _relations("relations_attributes"),
}
