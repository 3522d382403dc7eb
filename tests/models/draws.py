"""Seeded weights and tokens for tiny models."""

import torch

VOCABULARY = 101


def randomise(weights, seed=0):
    """Draw every tensor afresh, at sizes that keep activations near 1 and give each one a say."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in weights.items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1 and not name.endswith("_log"):
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        elif name.endswith(("weight", "D", "D_b")):
            tensor.copy_(1 + 0.3 * noise)
        elif name.endswith(("_log", "dt_bias", "dt_proj.bias")):
            tensor.copy_(noise - 1)
        else:
            tensor.copy_(0.3 * noise)


def token_ids(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (batch, length), generator=generator)
