"""The definition of Kimi Delta Attention."""

import torch
from torch import Tensor

from headwater._options import BetaActivation, Gate, StateLayout
from headwater.reference._common import spans, working_dtype
from headwater.reference._gate import kda_gate


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    state_layout: StateLayout = "kv",
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    gate: Gate | None = None,
    beta_activation: BetaActivation | None = None,
    recompute: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute Kimi Delta Attention. For each sequence and value head, with a K x V state ``S``::

        Z   = diag(exp g_t) S
        S   = Z + beta_t k_t (v_t - Z^T k_t)^T
        o_t = scale * S^T q_t

    The arguments are those of :func:`headwater.kda`. The output has v's dtype, and the state has the
    dtype of the arithmetic.
    """
    del recompute  # It trades time for memory, and changes no result.
    out_dtype, dtype = v.dtype, working_dtype(v)
    q, k, v, g, beta = (x.to(dtype) for x in (q, k, v, g, beta))
    batch, tokens, key_heads, key_dim = q.shape
    value_heads, value_dim = v.shape[2:]

    if qk_l2norm:
        q, k = _l2_normalise(q), _l2_normalise(k)
    q = q * (key_dim**-0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(value_heads // key_heads, dim=2) for x in (q, k))
    if gate is not None:
        g = kda_gate(g, gate.A_log, gate.dt_bias, lower_bound=gate.lower_bound, out_dtype=dtype)
    if beta_activation is not None:
        beta = {"sigmoid": 1, "double_sigmoid": 2}[beta_activation] * beta.sigmoid()
    if beta.ndim == 3:
        beta = beta[..., None]  # The same for every value channel.

    sequences = spans(cu_seqlens, tokens)
    if initial_state is None:
        states = v.new_zeros(batch * len(sequences), value_heads, key_dim, value_dim)
    else:
        states = _swap_layout(initial_state.to(dtype), state_layout)

    o = torch.zeros_like(v)  # Rows outside every packed sequence stay zero.
    final_states = torch.empty_like(states)
    for index, span in enumerate(sequences):
        rows = slice(index * batch, (index + 1) * batch)
        with torch.autocast(v.device.type, enabled=False):
            o[:, span], final_states[rows] = _scan(states[rows], *(x[:, span] for x in (q, k, v, g, beta)))
    return o.to(out_dtype), _swap_layout(final_states, state_layout) if output_final_state else None


def _scan(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Run the recurrence over ``[B, T, H, dim]`` tensors from a ``[B, H, K, V]`` state."""
    columns = (x[..., :, None].unbind(1) for x in (q, k, g.exp()))
    rows = (x[..., None, :].unbind(1) for x in (v, beta))
    outputs = []
    for q_t, k_t, decay_t, v_t, beta_t in zip(*columns, *rows, strict=True):
        state = decay_t * state
        state = state + k_t @ (beta_t * (v_t - k_t.mT @ state))
        outputs.append(q_t.mT @ state)
    return torch.stack(outputs, dim=1).squeeze(-2) if outputs else v, state


def _l2_normalise(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _swap_layout(state: Tensor, layout: StateLayout) -> Tensor:
    """Convert between ``[N, H, K, V]`` and the caller's layout, in either direction."""
    return {"kv": state, "vk": state.mT}[layout].contiguous()
