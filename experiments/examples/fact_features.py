"""Find the features that carry a fact, confirm them, explain one and steer with it."""

from pathlib import Path

import small_dictionary

import mechattr as ma

model, texts = ma.load("distilbert/distilgpt2"), small_dictionary.sentences()
if not (folder := Path("small_dictionary")).exists():
    small_dictionary.train(model, texts[:600], layer=2, folder=folder)
sae, held_out = ma.Dictionary.load(folder), texts[600:900]
print("On held-out sentences:", sae.check(model, held_out))

# Find. With a zero baseline, a feature's score estimates what ablating it would cost.
ASK = "Most people who live in {} speak"
example = model.example(ASK.format("France"), " French", foil=" German")
grid = ma.InputXGradient().grid(model, example, sae.features())
ranked = grid.sum("pos")
rebuilt = model.under(ma.ablate(sae.error())).score(example)
print(f"French less German: {model.score(example):.2f}, and without the error term {rebuilt:.2f}")

# Confirm. Every other active feature is the control.
sites = ranked.top(len(ranked.axes["feature"]))
drops = model.score(example) - model.sweep(example, [ma.ablate(site) for site in sites])
for site, score, drop in zip(
    sites[:3], ranked.scores.flatten().topk(3).values, drops, strict=False
):
    print(f"{site.label}: attribution {score:+.2f}, ablation {drop:+.2f}")
print(f"The {len(sites) - 3} others: ablation of at most {drops[3:].abs().max():.2f}")
together = ma.ProxySPEX(budget=256)(ma.feature_game(model, example, sites[:8]))
(pair,) = together.strongest(order=2, k=1)
print(f"The strongest pair: {' and '.join(pair.names)}, {pair.kind} {pair.score:+.2f}")

# Explain: where it fires, what it promotes, and which words switch it on.
best = sae.features(sites[0].features)
profile = ma.profile(model, held_out, best, k=8)
explanation = ma.explain(model, "She grew up in a small town near Paris", readout=best)
print(profile, explanation.verdict, sep="\n")

# Steer: hold it at its strongest value on the name of another country.
for country in ("Germany", "Japan", "Brazil"):
    prompt = model.example(ASK.format(country) + " fluent", " French", spans={"place": country})
    on_the_name = sae.features(sites[0].features, positions="place")
    steered = model.under(ma.clamp(on_the_name, 2 * profile.strongest[0].value))
    before, after = (view.generate(prompt, 1).output for view in (model, steered))
    print(f"{prompt.prompt}:{before}, and steered:{after}")

(ma.viz.grid(grid) + ma.viz.feature(profile) + explanation.view()).write_html("fact_features.html")
