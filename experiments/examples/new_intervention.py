"""A new intervention, and how an attribution and its faithfulness change under it.

Many heads rest on the first token. Here the later layers may not, and must look at the text.
"""

import torch

import mechattr as ma


def look_elsewhere(pattern: torch.Tensor) -> torch.Tensor:
    """[batch, head, query, key]: give the first key's weight to the others, where there are any."""
    rest = pattern * (torch.arange(pattern.shape[-1], device=pattern.device) > 0)
    total = rest.sum(dim=-1, keepdim=True)
    return torch.where(total > 0, rest / total.clamp(min=1e-20), pattern)


model = ma.load("openai-community/gpt2")
# `pointwise` says that each query is treated on its own, which keeps the fast paths.
no_sink = ma.Site("pattern", layers=range(9, 12)).edit(look_elsewhere, pointwise=True)
example = model.example("The Eiffel Tower is in the city of", target=" Paris")
metrics = [ma.PiSoftNC.small(), ma.PiSoftNS.small()]

attributions, scores = [], []
for name, view in {"as it is": model, "with no sink": model.under(no_sink)}.items():
    print(f"{name}: log p(Paris) = {float(view.log_probs(example)):.2f}")
    for method in (ma.Attention(), ma.GradELLM.recommended()):
        attribution = method(view, example)
        attribution.method += f", {name}"
        own, shuffled = ma.evaluate(view, [attribution, attribution.shuffled()], metrics)
        for score, control in zip(own, shuffled, strict=True):
            label = f"{score.method}, {score.metric.partition('(')[0]}"
            print(f"  {label}: {score.value:.3f} ({control.value:.3f} shuffled)")
        attributions.append(attribution)
        scores += [own, shuffled]

ma.viz.compare(attributions, scores).write_html("new_intervention.html")
