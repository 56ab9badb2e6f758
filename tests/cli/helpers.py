"""What several test files share."""

WORDS = ["cat", "dog", "film", "movie", "food", "news"]
ROWS = [
    {"prompt": f"The {a} is", "counterfactual": f"The {b} is", "target": " blue", "foil": " green"}
    for a, b in zip(WORDS, [*WORDS[1:], "sky"], strict=True)
]
