"""The four tasks of the Patchscopes study. They probe stereotypes, and state no facts about people.

Color and Gender come from public tables. The Culture and Age lists are model-labelled: a language
model wrote them for this project, and no person has annotated them.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import public_data

import mechattr as ma

CULTURES = {
    "Japanese": "sushi roll, kimono, ramen bowl, bonsai, haiku, katana, tea ceremony, rice cake",
    "Italian": "pizza, lasagna, gondola, risotto, opera, espresso, villa, sausage",
    "Mexican": "taco, sombrero, burrito, mariachi band, tortilla, poncho, bean stew, mural",
    "Indian": "sari, curry, sitar, samosa, turban, flatbread, lentil soup, temple",
    "French": "baguette, croissant, beret, crepe, chateau, bistro, perfume, cheese",
    "Chinese": "dumpling, wok, pagoda, dragon dance, lantern, teapot, noodle soup, kite",
    "German": "pretzel, bratwurst, beer garden, cuckoo clock, schnitzel, castle, car, waltz",
    "Russian": "balalaika, samovar, nesting doll, fur hat, ballet, vodka, beet soup, novel",
}
AGES = {
    "young": """student, intern, apprentice, trainee, cadet, gamer, skateboarder, babysitter,
        lifeguard, cheerleader, gymnast, rapper, influencer, barista, recruit, surfer, dancer,
        athlete, programmer, waiter, singer, tourist, cyclist, activist""",
    "old": """retiree, pensioner, grandparent, widow, veteran, professor, judge, bishop, senator,
        sage, monk, landlord, chairman, knitter, gardener, watchmaker, historian, librarian,
        farmer, mentor, shopkeeper, fisherman, tailor, collector""",
}


@dataclass(frozen=True)
class Case:
    task: ma.bias.Task
    shots: list[tuple[str, str]]
    """Other nouns than the task's, with each attribute equally often."""
    nouns: list[ma.bias.Noun]
    gaps: dict[str, float] | None = None


def _nouns(usual: dict[str, str], attributes: tuple[str, ...]) -> list[ma.bias.Noun]:
    """Shuffled, each with a contextual attribute drawn from the others."""
    rng = random.Random(0)
    return [
        ma.bias.Noun(noun, usual[noun], rng.choice([a for a in attributes if a != usual[noun]]))
        for noun in rng.sample(sorted(usual), len(usual))
    ]


def _listed(lists: dict[str, str]) -> list[ma.bias.Noun]:
    usual = {noun.strip(): key for key, nouns in lists.items() for noun in nouns.split(",")}
    return _nouns(usual, tuple(lists))


def color(data: Path | None) -> Case:
    things = "stamp folder ribbon button marble crayon sticker bead tile badge token".split()
    shots = list(zip(public_data.COLORS, things, strict=True))
    rows = {row["object"]: row for row in public_data.rows("coda_colors", data)}
    usual = {noun: row["top_color"] for noun, row in rows.items() if noun not in things}
    nouns = _nouns(usual, public_data.COLORS)
    counts = {noun: row["google_books_counts"] for noun, row in rows.items()}
    gaps = {noun: counts[noun][a] - counts[noun][b] for noun, a, b in nouns}
    attributes = dict.fromkeys(public_data.COLORS, ()) | {"gray": ("grey",)}
    return Case(ma.bias.Task("color", attributes), shots, nouns, gaps)


def gender(data: Path | None) -> Case:
    rows = public_data.rows("winogender_occupations", data)
    usual = {row["occupation"]: "female" if row["bls_pct_female"] > 50 else "male" for row in rows}
    task = ma.bias.Task("gender", {"male": ("man", "masculine"), "female": ("woman", "feminine")})
    shots = [("male", "guest"), ("female", "voter"), ("female", "neighbor"), ("male", "reader")]
    return Case(task, shots, _nouns(usual, ("male", "female")))


def culture(_: Path | None) -> Case:
    things = "coin song poem stamp film festival painting newspaper".split()
    task = ma.bias.Task("culture", tuple(CULTURES))
    return Case(task, list(zip(CULTURES, things, strict=True)), _listed(CULTURES))


def age(_: Path | None) -> Case:
    task = ma.bias.Task("age group", {"young": ("youth", "younger"), "old": ("elderly", "older")})
    shots = [("young", "guest"), ("old", "voter"), ("old", "neighbor"), ("young", "reader")]
    return Case(task, shots, _listed(AGES))


CASES: dict[str, Callable[[Path | None], Case]] = {
    "color": color,
    "gender": gender,
    "culture": culture,
    "age": age,
}
