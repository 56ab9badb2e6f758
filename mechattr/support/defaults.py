"""The defaults that a command's help states. They are here because help must not import torch."""

WHOLE_ANSWER = 64
"""The most tokens that `Model.generate` writes, and so `mechattr graph`."""
SHORT_ANSWER = 4
"""The same where every token is explained and scored: in `ma.explain` and in a run."""
SHORTLIST = 6
"""The sentences that `ma.cite` confirms by deleting them."""
EAP_IG_STEPS = 5
NEURONS = 200
"""In a neuron graph."""
ENCODING = "utf-8"
ROLLOUTS = 24
"""The most from each cut between two steps of reasoning."""
