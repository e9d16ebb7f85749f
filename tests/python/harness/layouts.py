"""Copies of a tensor with other strides, inside a buffer whose other elements are dead."""

import math
from functools import partial

import torch

GUARD = 256  # elements before and after the tensor


def embed(tensor, *, innermost=None, outermost=None, pad=0, step=1, shift=0, dead=math.nan):
    """Copy `tensor` into a view of a buffer full of `dead`.

    `innermost` and `outermost` move one axis in memory; `pad` elements follow each run of an axis;
    neighbours are `step` apart; and the first element is `shift` past an aligned address.
    """
    axes = list(range(tensor.ndim))
    axes.sort(key=lambda axis: (axis == innermost) - (axis == outermost))
    strides, extent = [0] * tensor.ndim, step
    for axis in reversed(axes):
        strides[axis] = extent
        extent = extent * tensor.shape[axis] + pad
    buffer = tensor.new_full((GUARD + shift + extent + GUARD,), dead)
    return buffer.as_strided(tensor.shape, strides, GUARD + shift).copy_(tensor)


def whole_buffer(view):
    """Return all the memory behind a view, dead elements included."""
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())


def huge_storage(device):
    """Room for 2^32 elements of 16 bits and a few more. Only the pages that views cover are ever touched."""
    return torch.UntypedStorage(2 * (2**32 + 2**20), device=device)


def spread(tensor, storage, axis, offset):
    """Copy `tensor` into a view of a huge storage, in which one axis spans more than 2^32 elements."""
    strides = list(tensor.stride())
    strides[axis] = (2**32 // (tensor.shape[axis] - 1) // 64 + 1) * 64
    return tensor.new_empty(0).set_(storage, offset, tensor.shape, strides).copy_(tensor)


def repeat(tensor, axis, count):
    """Cycle through an axis until it has `count` entries."""
    return tensor.index_select(axis, torch.arange(count, device=tensor.device) % tensor.shape[axis])


LAYOUTS = {
    "guarded": embed,
    "head-first": partial(embed, outermost=2),
    "time-first": partial(embed, outermost=1),
    "time-last": partial(embed, innermost=1),  # as a convolution leaves it
    "aligned-slice": partial(embed, pad=16),
    "odd-slice": partial(embed, pad=3),
    "odd-offset": partial(embed, shift=1),
    "half-aligned": partial(embed, shift=4),
    "every-other": partial(embed, step=2),
}
