"""flash-linear-attention's calls, on Headwater's kernels. FLA and Triton need not be installed.

Options that only steer FLA's own kernels are accepted and change nothing. Any other unknown option raises,
where FLA would drop it.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from headwater import BetaActivation, Gate, kda, kda_gate, kda_gate_cumsum

__all__ = ["chunk_kda", "fused_kda_gate", "fused_recurrent_kda", "kda_gate_chunk_cumsum"]

# What callers pass to whichever of FLA's functions they have picked.
_HINTS = frozenset(
    (
        "chunk_indices",
        "chunk_size",
        "cu_seqlens_cpu",
        "disable_recompute",
        "max_num_seqs",
        "safe_gate",
        "use_graph",
    )
)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    **hints: object,
) -> tuple[Tensor | None, ...]:
    """Returns ``o``, in q's dtype, and the final state or None.

    ``return_intermediate_states`` adds the state that enters each chunk, as ``[B, chunks, HV, K, V]`` in q's
    dtype. That costs one more call per chunk, and reads ``cu_seqlens`` on the host.
    """
    _require_hints("chunk_kda", hints)
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_kda: `chunk_size` must be either 32 or 64, but is {chunk_size!r}")
    if cp_context is not None:
        raise NotImplementedError("chunk_kda: cp_context is given; expected None, as a call uses one device")
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("chunk_kda: lower_bound is None; expected a negative number with safe_gate")
    if return_intermediate_states and torch.is_grad_enabled():
        raise ValueError("chunk_kda: return_intermediate_states is set with gradients on; expected no_grad")

    inputs = (*_one_dtype(q, k, v), g, beta)
    initial_state = _as_dtype(initial_state, torch.float32)
    options: dict[str, Any] = {
        "scale": scale,
        "state_layout": "vk" if state_v_first or transpose_state_layout else "kv",
        "qk_l2norm": use_qk_l2norm_in_kernel,
        "gate": Gate(_flat(A_log), _flat(dt_bias), lower_bound) if use_gate_in_kernel else None,
        "beta_activation": _beta_activation("chunk_kda", use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    o, state = kda(
        *inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        recompute=not disable_recompute,
        **options,
    )
    if not return_intermediate_states:
        return _as_dtype(o, q.dtype), state
    offsets = cu_seqlens if cu_seqlens is None or cu_seqlens_cpu is None else cu_seqlens_cpu
    return (
        o.to(q.dtype),
        state,
        _chunk_states(inputs, initial_state, offsets, chunk_size, options).to(q.dtype),
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    **hints: object,
) -> tuple[Tensor | None, ...]:
    """Returns ``o``, in v's dtype, and the final state or None. Unlike FLA's, it has a gradient."""
    _require_hints("fused_recurrent_kda", hints)
    o, state = kda(
        *_one_dtype(q, k, v),
        g,
        beta,
        scale=scale,
        initial_state=_as_dtype(initial_state, torch.float32),
        output_final_state=output_final_state,
        state_layout="vk" if state_v_first or transpose_state_layout else "kv",
        cu_seqlens=cu_seqlens,
        qk_l2norm=use_qk_l2norm_in_kernel,
        gate=Gate(_flat(A_log), _flat(dt_bias), lower_bound) if use_gate_in_kernel else None,
        beta_activation=_beta_activation("fused_recurrent_kda", use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )
    return _as_dtype(o, v.dtype), state


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | int | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
    *,
    g_bias: Tensor | None = None,
) -> Tensor:
    """Turns a raw gate ``[..., H, K]`` into log decays.

    It also takes the older form that Kimi Linear's own code uses: ``(g, A_log, head_dim, g_bias=...)``, with
    ``g`` as ``[..., H * head_dim]``.
    """
    if isinstance(dt_bias, int):
        if dt_bias < 1 or g.shape[-1] % dt_bias:
            raise ValueError(f"fused_kda_gate: head_dim is {dt_bias}; expected a divisor of {g.shape[-1]}")
        g, dt_bias = g.unflatten(-1, (-1, dt_bias)), g_bias
    elif g_bias is not None:
        raise TypeError("fused_kda_gate: g_bias is given without head_dim; expected dt_bias in its place")
    return kda_gate(g, _flat(A_log), _flat(dt_bias), lower_bound=lower_bound, out_dtype=output_dtype)


def kda_gate_chunk_cumsum(
    g: Tensor,
    A_log: Tensor | None,
    chunk_size: int,
    scale: float | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    lower_bound: float | None = None,
    **hints: object,
) -> Tensor:
    """The gate, summed within each chunk and scaled. As in FLA, the result is detached."""
    _require_hints("kda_gate_chunk_cumsum", hints)
    with torch.no_grad():
        return kda_gate_cumsum(
            g,
            _flat(A_log),
            _flat(dt_bias),
            chunk_size=chunk_size,
            lower_bound=lower_bound,
            scale=1.0 if scale is None else scale,
            cu_seqlens=cu_seqlens,
            out_dtype=g.dtype if output_dtype is None else output_dtype,
        )


def _require_hints(op: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in _HINTS:
            raise TypeError(f"{op}: {name} is unknown; expected an option of FLA's {op}")


def _beta_activation(op: str, sigmoid: bool, doubled: bool) -> BetaActivation | None:
    if not doubled:
        return "sigmoid" if sigmoid else None
    if not sigmoid:
        raise ValueError(f"{op}: allow_neg_eigval is set; expected use_beta_sigmoid_in_kernel with it")
    return "double_sigmoid"


def _flat(parameter: Tensor | None) -> Tensor | None:
    """FLA reads the gate's parameters as flat arrays, whatever their shapes."""
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()


def _as_dtype(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FLA lets the three differ. Only float32 holds any two of the dtypes exactly."""
    return (q, k, v) if q.dtype == k.dtype == v.dtype else (q.float(), k.float(), v.float())


def _chunk_states(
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
                _, state = kda(
                    *(x[:, start - chunk_size : start] for x in inputs), initial_state=state, **options
                )
            if state is not None:
                slot.copy_(state)
    return states
