"""The definition of attention's dropout mask."""

import math

import torch
from torch import Tensor

from headwater._options import Dropout

_LEVELS = 2**16
_WORD = 2**32 - 1

# Philox-4x32-7 (Salmon et al., 2011).
_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def dropout_mask(dropout: Dropout, sequence: int, heads: int, queries: int, keys: int) -> Tensor:
    """Return which weights of one sequence are kept, as bool ``[queries, heads, keys]``.

    Write query i as ``16 a + 8 u + r``, and key j as ``16 b + 8 w + 2 c + e``. Run Philox on 32-bit words::

        counter = (32 b + 4 r + c, 16 a, sequence * heads + head, offset)
        key     = (seed, (seed xor offset) >> 32)

    The weight is kept if half ``e`` of word ``2 w + u`` is at least ``p * 2 ** 16``, rounded.
    """
    seed, offset = dropout.state.tolist()
    sizes = (-(-queries // 16), 8, heads, -(-keys // 16), 4)
    a, r, head, b, c = torch.meshgrid(
        *(torch.arange(size, device=dropout.state.device) for size in sizes), indexing="ij"
    )
    stream = (sequence * heads + head) & _WORD
    counter = (32 * b + 4 * r + c, 16 * a, stream, torch.full_like(a, offset & _WORD))
    words = torch.stack(_philox(counter, (seed, (seed ^ offset) >> 32))).unflatten(0, (2, 2))
    kept = torch.stack((words % _LEVELS, words // _LEVELS), dim=-1) >= _threshold(dropout.p)
    return torch.einsum("wuarhbce->aurhbwce", kept).flatten(4).flatten(0, 2)[:queries, :, :keys]


def dropout_gain(p: float) -> float:
    """Return the factor of the weights that are kept, which leaves their mean unchanged."""
    return _LEVELS / (_LEVELS - _threshold(p))


def _threshold(p: float) -> int:
    as_passed = torch.tensor(p, dtype=torch.float32, device="cpu").item()
    return min(math.floor(as_passed * _LEVELS + 0.5), _LEVELS - 1)


def _philox(x: tuple[Tensor, ...], key: tuple[int, int]) -> tuple[Tensor, ...]:
    for index in range(_ROUNDS):
        key_0, key_1 = ((word + index * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True))
        high_0, low_0 = _multiply(x[0], _MULTIPLIERS[0])
        high_1, low_1 = _multiply(x[2], _MULTIPLIERS[1])
        x = (high_1 ^ x[1] ^ key_0, low_1, high_0 ^ x[3] ^ key_1, low_0)
    return x


def _multiply(x: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Return the high and low words of a product. Taking 2 ** 32 from the factor keeps it within int64."""
    product = x * (factor - 2**32)
    return x + (product >> 32), product & _WORD
