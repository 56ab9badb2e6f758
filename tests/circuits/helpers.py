"""What several test files share."""

import torch

# Several families compute their norms and softmax in float32, whatever the weights.
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def some(circuit, share, seed=0):
    draws = torch.rand(len(circuit.mask), generator=torch.Generator().manual_seed(seed))
    return circuit.with_mask(draws < share)
