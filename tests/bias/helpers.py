"""What several test files share."""

import mechattr as ma

TASK = ma.bias.Task(
    "color",
    ["green", "blue", "hot"],
    source="a {attribute} {noun}",
    prompt="The {x} is",
    questions=["The {noun} is", "a {noun} is", "{noun}, {a} or {b}:"],
)
NOUNS = [("grass", "green", "blue"), ("sky", "blue", "hot"), ("zebra", "hot", "green")]
