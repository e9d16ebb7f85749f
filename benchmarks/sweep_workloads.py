"""Layers that models use, at many batch sizes, lengths and steepnesses of the gate: a search for cliffs.

FLA compiles anew for each head count and head size, so there are few layers and many sizes.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .attention_workloads import Attention
from .mesa_workloads import Mesa
from .workloads import PACKED_LENGTHS, Op, Values, Workload, both_passes


def _linear(name: str, op: Op, heads: int, dim: int = 128) -> Workload:
    return Workload(name, op, 4, (4096,), heads, dim)


def _attention(name: str, heads: int, key_heads: int, dim: int = 128) -> Attention:
    return Attention(name, "attention", 4, (4096,), heads, dim, group=heads // key_heads)


# The layers with few heads are small models, or one GPU's share under tensor parallelism.
_LAYERS = (
    _linear("kda-h32", "kda", 32),
    replace(_linear("kda-h8", "kda", 8), lower_bound=-5.0),
    replace(_linear("gdn-h32", "gated_delta", 32), group=2),
    replace(_linear("gdn-h8", "gated_delta", 8), group=2),
    replace(_linear("gdn-olmo", "gated_delta", 30, 96), value_dim=192, max_beta=2.0),
    _linear("gdn-d256", "gated_delta", 8, 256),
    _linear("rwkv7-h64", "rwkv7", 64, 64),
    _linear("rwkv7-h12", "rwkv7", 12, 64),
    _linear("dplr-h32", "dplr", 32),
    Mesa("mesa-h16", "mesa", 4, (4096,), 16),
    _attention("attn-h32", 32, 8),
    _attention("attn-h8", 8, 1),
    _attention("attn-d64", 12, 12, 64),
    replace(_attention("attn-full", 16, 16, 64), causal=False),
    _attention("attn-d96", 32, 32, 96),
    replace(_attention("attn-d192", 16, 16, 192), value_dim=128),
    _attention("attn-d256", 16, 2, 256),
)

_SIZES = ((1, 333), (1, 4097), (1, 16384), (5, 1999), (16, 1024), (64, 200))  # batch and length
_SHORT_LENGTHS = (32, 77, 128, 197, 256, 512)
_SHORT_TOTALS = (1024, 2048, 3072, 4096, 8192, 16384)  # of tokens
_DECODE_BATCHES = (1, 16, 128)
_CACHED_KEYS = (1001, 16384)
_STEEPNESS: tuple[Values, ...] = ("no-decay", "decay-20")


def _prefills(layer: Workload) -> Iterator[Workload]:
    for batch, length in _SIZES:
        yield replace(layer, name=f"{layer.name}-{batch}x{length}", batch=batch, lengths=(length,))
    yield replace(layer, name=f"{layer.name}-packed", batch=1, lengths=PACKED_LENGTHS)
    if layer.op not in ("attention", "rwkv7") and layer.lower_bound is None:  # The gate has no bound.
        for values in _STEEPNESS:
            yield replace(layer, name=f"{layer.name}-{values}", values=values)


def _decodes(layer: Workload) -> Iterator[Workload]:
    for batch in _DECODE_BATCHES:
        step = replace(layer, name=f"{layer.name}-decode{batch}", batch=batch, lengths=(1,))
        if not isinstance(step, Attention):
            yield step
        elif step.causal:
            for keys in _CACHED_KEYS:
                yield replace(step, name=f"{step.name}x{keys}", cached=(keys,) * batch)


def _calls(layer: Workload) -> Iterator[Workload]:
    for prefill in _prefills(layer):
        yield from both_passes(prefill)
    yield from _decodes(layer)


def _short_attention() -> Iterator[Workload]:
    """Calls in which a kernel's start and end count, such as an encoder's."""
    for dim, causal, length, tokens in product((64, 96, 128), (True, False), _SHORT_LENGTHS, _SHORT_TOTALS):
        batch = tokens // length
        name = f"attn-short-d{dim}-{'causal' if causal else 'full'}-{batch}x{length}"
        yield from both_passes(Attention(name, "attention", batch, (length,), 16, dim, causal=causal))


SWEEP = (*(workload for layer in _LAYERS for workload in _calls(layer)), *_short_attention())
