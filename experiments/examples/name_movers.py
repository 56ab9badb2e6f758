"""Find GPT-2 small's name-mover heads (Wang et al., arXiv 2211.00593), then their backups."""

import itertools

import mechattr as ma

PUBLISHED = {"9.6", "9.9", "10.0"}
BACKUPS = {"9.0", "9.7", "10.1", "10.2", "10.6", "10.10", "11.2", "11.9"}
TEMPLATES = [
    "When {0} and {1} went to the store, {2} gave a drink to",
    "After {1} and {0} had lunch at the office, {2} passed a note to",
]
NAMES = "Mary John Tom Anna Kate Paul James Alice Emma Mark".split()

model = ma.load("openai-community/gpt2")
examples = [
    model.example(
        template.format(receiver, giver, giver),
        target=f" {receiver}",
        foil=f" {giver}",
        counterfactual=template.format("Sarah", "David", "Laura"),
    )
    for receiver, giver in itertools.pairwise(NAMES)
    for template in TEMPLATES
]

direct = ma.path_patching(model, examples, ma.Site("z", positions=-1), "logits")
effects, cells = direct.scores.flatten().topk(5)
ranked = [f"{cell // 12}.{cell % 12}" for cell in cells.tolist()]
for head, effect in zip(ranked, effects, strict=True):
    print(f"{head:>6} {effect:+.2f}", "(a published name mover)" if head in PUBLISHED else "")
movers = set(ranked[:3])

# A backup matters more once a mover is gone, so their interaction is negative.
game = ma.head_game(model, examples[::3], layers=[9, 10, 11], positions=-1, rescale=False)
spectrum = ma.ProxySPEX(budget=800)(game)
print(spectrum)
backups: dict[str, float] = {}
for pair in spectrum.strongest(order=2, k=None):
    if len(others := set(pair.names) - movers) == 1:
        backups[min(others)] = backups.get(min(others), 0) + pair.score
for head in sorted(backups, key=backups.__getitem__)[:6]:
    print(f"{head:>6} {backups[head]:+.2f}", "(a published backup)" if head in BACKUPS else "")

(ma.viz.grid(direct) + ma.viz.heads(spectrum, k=8)).write_html("name_movers.html")
