"""Ways to pack 150 tokens into sequences, good and bad."""

import torch

PACKINGS = {
    "one": (0, 150),
    "ragged": (0, 1, 18, 33, 98, 150),
    "on-edges": (0, 16, 80, 144, 150),
    "whole-block-off-edge": (0, 63, 127, 150),
    "tiny": (*range(0, 20), *range(20, 151, 13)),
    "empty-first": (0, 0, 0, 70, 150),
    "empty-middle": (0, 70, 70, 70, 150),
    "empty-last": (0, 70, 150, 150, 150),
    "all-empty": (0, 0, 0),
    "all-empty-inside": (70, 70, 70),
    "rows-after": (0, 20, 90),
    "rows-before": (67, 90, 150),
    "rows-around": (5, 75, 75, 131),
}
BAD_OFFSETS = {
    "falling": (0, 100, 40, 150),
    "overrun": (0, 40, 100, 151),
    "negative": (-1, 40, 100, 150),
    "wild": (2**31 - 1, -(2**31), 2**30, 7),
}


def without_middle(results, begin, end):
    """Drop the results of the second of three sequences, and the gradients of what all three share."""
    return {
        name: x[::2] if name.endswith("state") else torch.cat([x[:, :begin], x[:, end:]], dim=1)
        for name, x in results.items()
        if name not in ("dA_log", "ddt_bias", "dlamb")
    }
