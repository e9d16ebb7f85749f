"""What FLA's calls of KDA and the gated delta rule share."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headwater.compat.fla._arguments import as_dtype, one_dtype

Op = Callable[..., tuple[Tensor, Tensor | None]]


def run_recurrent(
    op: Op, inputs: tuple[Tensor, ...], initial_state: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """Returns ``o``, in v's dtype, and the final state."""
    q, k, v, g, beta = inputs
    o, state = op(
        *one_dtype(q, k, v), g, beta, initial_state=as_dtype(initial_state, torch.float32), **options
    )
    return as_dtype(o, v.dtype), state


def run_chunked(
    name: str,
    op: Op,
    inputs: tuple[Tensor, ...],
    options: dict[str, Any],
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
    disable_recompute: bool,
    states_every: int | None,
) -> tuple[Tensor | None, ...]:
    """Returns ``o`` and the final state, and with ``states_every`` the state that enters each such chunk."""
    if states_every and torch.is_grad_enabled():
        raise ValueError(f"{name}: return_intermediate_states is set with gradients on; expected no_grad")
    dtype = inputs[0].dtype
    inputs = (*one_dtype(*inputs[:3]), *inputs[3:])
    initial_state = as_dtype(initial_state, torch.float32)
    o, state = op(
        *inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        recompute=not disable_recompute,
        **options,
    )
    if not states_every:
        return as_dtype(o, dtype), state
    offsets = cu_seqlens if cu_seqlens is None or cu_seqlens_cpu is None else cu_seqlens_cpu
    states = _chunk_states(op, inputs, initial_state, offsets, states_every, options)
    return o.to(dtype), state, states.to(dtype)


def _chunk_states(
    op: Op,
    inputs: tuple[Tensor, ...],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    chunk_size: int,
    options: dict[str, Any],
) -> Tensor:
    """The state that enters each chunk. The chunks of packed sequences follow one another."""
    batch, tokens, heads, value_dim = inputs[2].shape
    key_dim = inputs[0].shape[3]
    matrix = (key_dim, value_dim) if options["state_layout"] == "kv" else (value_dim, key_dim)
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    starts = [range(begin, end, chunk_size) for begin, end in itertools.pairwise(offsets)]

    states = inputs[0].new_zeros(batch, sum(map(len, starts)), heads, *matrix)
    slots = iter(states.unbind(1))
    for index, sequence in enumerate(starts):
        state = None if initial_state is None else initial_state[index * batch : (index + 1) * batch]
        for start, slot in zip(sequence, slots, strict=False):
            if start > sequence.start:
                _, state = op(
                    *(x[:, start - chunk_size : start] for x in inputs), initial_state=state, **options
                )
            if state is not None:
                slot.copy_(state)
    return states
