"""Recipes for attention's inputs. Whatever a call must not read holds NaN."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import pytest
import torch

from harness.attention.calls import KEY_SIDE, QUERY_SIDE, AttentionCall
from harness.cases import BF16, DTYPE_NAMES, FP32, differences

DROPOUT_STATE = (0x1234_5678_9ABC_DEF0, 0x0FED_CBA9_8765_4321)
# The widths for which the GPU has kernels of their own.
WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256), (96, 96))


@dataclass(frozen=True)
class Case:
    """A call, described by how it differs from a small and ordinary one."""

    dtype: torch.dtype = BF16
    batch: int = 1
    queries: int | tuple = 150  # A tuple gives the lengths of packed sequences.
    keys: int | tuple | None = None  # like the queries; with a cache, the new ones
    margins: tuple = (0, 0)  # rows before the first packed sequence and after the last
    used: tuple | None = None
    used_k: tuple | None = None
    heads: int = 2  # of keys and values
    group: int = 1
    dims: tuple = (64, 64)
    index_dtype: torch.dtype = torch.int32
    values: str = "normal"  # see _draw_tokens

    scale: float | None = None
    causal: bool = False
    window: tuple | None = None
    softcap: float | None = None
    alibi: str | None = None  # "heads" or "sequences"
    dropout: float = 0.0
    splits: int | None = None
    deterministic: bool = False

    lse: bool = True
    probabilities: bool = False
    backward: bool = True  # unless there is a cache
    lse_gradient: bool = False

    cached: tuple | None = None  # the cache's lengths
    append: bool = True
    page_size: int | None = None
    rows: bool = False  # Sequences take rows of the cache in no order, and leave two over.
    starts: tuple | None = None
    rotary: int | None = None  # channels
    interleaved: bool = False
    advance_queries: bool = True

    def __str__(self):
        return "-".join([DTYPE_NAMES[self.dtype], *differences(self, first=1)])

    @property
    def packed(self):
        return isinstance(self.queries, tuple)

    @property
    def sequences(self):
        return len(self.queries) if self.packed else self.batch

    @property
    def never_decodes(self):
        """Whether it is well beyond the decode kernel, which takes 16 rows a sequence in 16 bits."""
        return self.dtype == FP32 or self.batch * self.tokens("q") * self.group > 32 * self.sequences

    @property
    def never_light(self):
        return self.dtype == FP32 or self.splits is not None

    def spans(self, side):
        """Return the index in [B, T] of each sequence's used tokens, on the side of "q" or "k"."""
        sizes = self.queries if side == "q" or self.keys is None else self.keys
        used = self.used if side == "q" or self.used_k is None else self.used_k
        if self.packed:
            origins = [(0, begin) for begin in self.offsets(sizes)[:-1]]
        else:
            origins, sizes = [(row, 0) for row in range(self.batch)], [sizes] * self.batch
        return [(row, slice(at, at + n)) for (row, at), n in zip(origins, used or sizes, strict=True)]

    def lengths(self, side):
        return [span.stop - span.start for _, span in self.spans(side)]

    def offsets(self, sizes):
        return list(itertools.accumulate(sizes, initial=self.margins[0]))

    def tokens(self, side):
        sizes = self.queries if side == "q" or self.keys is None else self.keys
        return sum(sizes) + sum(self.margins) if self.packed else sizes


def decoding(*cached, queries=1, **options):
    """A dense step over a cache that holds this many keys for each sequence."""
    return Case(batch=len(cached), queries=queries, cached=cached, **options)


def each_case(*cases):
    return pytest.mark.parametrize("case", dict.fromkeys(cases), ids=str)


def _one_hot(shape):
    """Token t is 1 in channel t, wrapped round."""
    _, tokens, _, dim = shape
    return (torch.arange(tokens)[:, None, None] % dim == torch.arange(dim)).float().expand(shape).clone()


def _draw_tokens(case, q_shape, k_shape):
    o_shape, v_shape = ((*shape[:3], case.dims[1]) for shape in (q_shape, k_shape))
    q, k, v, grad_o = map(torch.randn, (q_shape, k_shape, v_shape, o_shape))
    match case.values:
        case "one-hot":  # o shows which keys a query saw, and dv which queries saw a key.
            q, v, grad_o = 0 * q, _one_hot(v_shape), _one_hot(o_shape)
        case "raised" | "lowered":  # At a scale of 1/8, every score moves by 100, and its exp leaves fp32.
            q[..., -1], k[..., -1] = 800, 1 if case.values == "raised" else -1
        case "rising" | "falling":  # Along the keys, a row's maximum moves all the time, or never.
            ramp = torch.linspace(-1, 1, k_shape[1])[:, None]
            q[..., -1], k[..., -1] = 160, ramp if case.values == "rising" else -ramp
        case "integers":  # Products are exact and positive, so the definition is met at any scale.
            q, k = (torch.randint(1, 128, shape).float() for shape in (q_shape, k_shape))
        case "normal":
            pass
        case _:
            raise ValueError(case.values)
    return {"q": q, "k": k, "v": v, "grad_o": grad_o}


def _kill_unused(tensor, spans):
    alive = torch.zeros(tensor.shape[:2], dtype=torch.bool)
    for span in spans:
        alive[span] = True
    tensor[~alive] = math.nan


def _draw_cache(case):
    """Only the keys that some query sees are stored. Unused entries of a page table name page 0."""
    new = case.lengths("k") if case.append else [0] * case.sequences
    ends = [old + count for old, count in zip(case.cached, new, strict=True)]
    page_size = case.page_size or max(*ends, 1) + 3
    pages_in_row = max(*ends, 1) // page_size + 1
    row_count = case.sequences + 2 * case.rows
    rows = torch.randperm(row_count)[: case.sequences] if case.rows else torch.arange(row_count)
    table = torch.arange(row_count)[:, None]
    if case.page_size:
        counts = [math.ceil(end / page_size) for end in ends]
        table = torch.zeros(row_count, pages_in_row, dtype=torch.int64)
        for row, pages in zip(rows, (torch.randperm(sum(counts)) + 1).split(counts), strict=True):
            table[row, : len(pages)] = pages

    pools = [torch.full((int(table.max()) + 1, page_size, case.heads, dim), math.nan) for dim in case.dims]
    left = math.inf if case.window is None or case.window[0] is None else case.window[0]
    for n, (old, end, queries) in enumerate(zip(case.cached, ends, case.lengths("q"), strict=True)):
        first = max(case.starts[n] if case.starts else 0, end - queries - left)
        positions = torch.arange(min(first, old), old)
        stored = _draw_tokens(case, (1, 0, 1, case.dims[0]), (1, old, case.heads, case.dims[0]))
        for pool, name in zip(pools, KEY_SIDE, strict=True):
            pool[table[rows[n], positions // page_size], positions % page_size] = stored[name][0, positions]

    tensors = {"cache_k": pools[0].to(case.dtype), "cache_v": pools[1].to(case.dtype)}
    if case.rotary:
        ends = map(sum, zip(case.cached, map(max, new, case.lengths("q")), strict=True))
        positions = max(1, *ends)  # None is to spare, so the table's last row is read.
        angles = 2 * math.pi * torch.rand(positions, case.rotary // 2)
        table_dtype = FP32 if case.interleaved else case.dtype
        tensors |= {"cos": angles.cos().to(table_dtype), "sin": angles.sin().to(table_dtype)}
    indices = {"page_table": table if case.page_size else None, "rows": rows if case.rows else None}
    return tensors, indices | {"lengths": case.cached, "starts": case.starts}


@lru_cache(maxsize=8)
def make_call(case):
    """Draw the case's inputs on the CPU. They are shared, so copy one before changing it."""
    torch.manual_seed(0)
    heads = case.heads * case.group
    q_shape = (case.batch, case.tokens("q"), heads, case.dims[0])
    drawn = _draw_tokens(case, q_shape, (case.batch, case.tokens("k"), case.heads, case.dims[0]))
    tensors = {name: x.to(case.dtype) for name, x in drawn.items()}
    if case.lse_gradient:  # about as large as the gradient of a weight
        tensors["grad_lse"] = torch.randn(q_shape[:3]) * math.sqrt(case.dims[1])
    for name, tensor in tensors.items():
        _kill_unused(tensor, case.spans("q" if name in QUERY_SIDE else "k"))

    names = ("scale", "causal", "window", "softcap", "dropout", "splits", "deterministic")
    options = {name: getattr(case, name) for name in names}
    options |= {"output_lse": case.lse, "output_probabilities": case.probabilities}
    indices = {"used_lengths": case.used, "used_lengths_k": case.used_k}
    if case.packed:
        indices["cu_seqlens"] = case.offsets(case.queries)
        indices["cu_seqlens_k"] = case.keys and case.offsets(case.keys)
    if case.alibi:
        shape = {"heads": (heads,), "sequences": (case.sequences, heads)}[case.alibi]
        tensors["alibi_slopes"] = 2 ** (-1 - 7 * torch.rand(shape))
    if case.dropout:
        tensors["dropout_state"] = torch.tensor(DROPOUT_STATE)
    if case.cached:
        cache, cache_indices = _draw_cache(case)
        tensors, indices = tensors | cache, indices | cache_indices
    if case.rotary:
        options |= {"interleaved": case.interleaved, "advance_queries": case.advance_queries}
    tensors |= {name: torch.as_tensor(x).to(case.index_dtype) for name, x in indices.items() if x is not None}

    call = AttentionCall(tensors, options)
    call = call if case.append else call.with_tensors(k=None, v=None)
    return call if case.backward and not case.cached else call.forward_only()
