"""Patch one head from each prompt's counterfactual, then ablate it, over prompts of unequal length.

The default, head 8.6 of GPT-2 small, is one that Wang et al. (arXiv 2211.00593) found to keep the
model from repeating the subject's name. In each counterfactual the other person gives.

    python experiments/examples/patch_one_head.py [--model M] [--layer L] [--head H]
"""

import argparse

import mechattr as ma

ROWS = [
    {
        "prompt": "When Mary and John went to the store, John gave a drink to",
        "counterfactual": "When Mary and John went to the store, Mary gave a drink to",
        "target": " Mary",
        "foil": " John",
        "spans": {"giving": "gave a drink to"},
    },
    {
        "prompt": "After Tom and Anna had a walk in the old park, Tom gave the ball to",
        "counterfactual": "After Tom and Anna had a walk in the old park, Anna gave the ball to",
        "target": " Anna",
        "foil": " Tom",
        "spans": {"giving": "gave the ball to"},
    },
    {
        "prompt": "While Paul and Kate waited, Kate handed a book to",
        "counterfactual": "While Paul and Kate waited, Paul handed a book to",
        "target": " Paul",
        "foil": " Kate",
        "spans": {"giving": "handed a book to"},
    },
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--layer", type=int, default=8)
parser.add_argument("--head", type=int, default=6)
options = parser.parse_args()

model = ma.load(options.model)
examples = model.examples(ROWS)
head = ma.Site("z", layers=[options.layer], heads=[options.head], positions="giving")
views = {
    "clean": model,
    "patched": model.under(ma.patch(head)),
    "zero-ablated": model.under(ma.ablate(head)),
    "mean-ablated": model.under(ma.ablate(head, ma.mean(model, examples))),
}
print(f"Logit of the receiver less the giver's, for each prompt, at {head}")
for name, view in views.items():
    print(f"{name:>13}", view.score(examples).numpy().round(2))
