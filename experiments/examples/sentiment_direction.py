"""Find GPT-2's sentiment direction (Tigges et al., arXiv 2310.15154), and remove it.

The sentences and their labels are model-written.
"""

import itertools

import torch

import mechattr as ma

GOOD = "wonderful brilliant lovely superb delightful amazing charming fantastic".split()
BAD = "awful boring dreadful horrible dull disgusting clumsy pathetic".split()
THINGS = "film meal hotel book".split()
HELD_OUT = {"loved": "hated", "enjoyed": "disliked", "adored": "despised", "liked": "regretted"}

model, layer = ma.load("openai-community/gpt2"), 5
good, bad = ([f"The {x} was {word}" for x in THINGS for word in words] for words in (GOOD, BAD))
last = ma.Site("resid_post", layer, positions=-1)
sentiment = ma.Direction.from_means(model, good, bad, last, name="sentiment")
probe = ma.probe(model, good + bad, [True] * len(good) + [False] * len(bad), last)
cosine = torch.cosine_similarity(sentiment.vector, probe.directions[True].vector, dim=0)
print(f"{probe}\nIts cosine with the difference of means: {cosine:.2f}")

# The test has other words, and verbs in place of adjectives.
ASK = "I really {} this {}. In one word, it was"
pairs = list(itertools.product(HELD_OUT.items(), ["show", "game", "album"]))
praise, blame = (
    [model.example(ASK.format(verbs[side], x), " great", foil=" terrible") for verbs, x in pairs]
    for side in (0, 1)
)
later = ma.Site("resid_post", layers=range(layer, 12), positions="after_first")
randoms = torch.randn(5, len(sentiment.vector), generator=torch.Generator().manual_seed(0))
directions = [sentiment.at(later), *(ma.Direction(later, vector) for vector in randoms)]
edits = [ma.Intervention(), *map(ma.ablate, directions)]
plain, removed, *controls = (model.sweep(praise, edits) - model.sweep(blame, edits)).mean(dim=0)
print("How much more 'great' leads 'terrible' after praise than after blame:")
print(f"  the model {plain:.2f}, without the direction {removed:.2f}")
print(f"  without a random one {min(controls):.2f} to {max(controls):.2f}")

fact = model.example("Paris is the capital of", " France")
with_it, without_it = model.sweep(fact, edits[:2])
print(f"An unrelated fact's log-odds: {with_it:.2f}, and without it {without_it:.2f}")

reviews = [example.prompt for example in praise + blame]
pages = ma.viz.feature(ma.profile(model, reviews, sentiment, k=5))
before, after = (ma.Occlusion()(view, blame[0]) for view in (model, model.under(edits[1])))
after.method += ", without the direction"
(pages + ma.viz.compare([before, after])).write_html("sentiment_direction.html")
