"""What several test files share."""

from torch.testing import assert_close

PROMPTS = ["The sky is blue and the grass", "a dull film", "one two three four five six cat dog"]
OTHERS = ["The cat is blue and the grass", "a good film", "one two three four hot six cat dog"]


def widths_at(model, name, work):
    """The [batch, pos] of each input of a module, seen without looking like a user's hook."""
    assert model.shortcuts.available  # The probes run now, and not during the work.
    point, shapes = model.adapter.points[name], []
    forward = point.forward
    point.forward = lambda x: shapes.append(tuple(x.shape[:2])) or forward(x)
    try:
        work()
    finally:
        del point.forward
    return shapes


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def examples_of(model):
    """Of unequal lengths, and in a decoder with 3, 1 and 2 targets."""
    targets = [None] * 3 if model.is_classifier else [" is green .", " movie", " up down"]
    rows = zip(PROMPTS, targets, OTHERS, ["sky is", "dull film", "five six"], strict=True)
    return [
        model.example(prompt, target, counterfactual=other, spans={"pair": pair}, readout="logit")
        for prompt, target, other, pair in rows
    ]
