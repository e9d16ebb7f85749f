"""The definition of KDA's gate."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from headwater.reference._common import spans, working_dtype


def kda_gate(
    raw: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Turn a raw gate ``[..., H, K]`` into log decays. With ``x = raw + dt_bias``::

        no lower_bound:  -exp(A_log) * softplus(x)
        lower_bound:     lower_bound * sigmoid(exp(A_log) * x)

    Pass ``out_dtype=torch.float64`` to keep a float64 result.
    """
    x = raw.to(working_dtype(raw))
    if dt_bias is not None:
        x = x + dt_bias.to(x.dtype).reshape(x.shape[-2:])
    rate = 1.0 if A_log is None else A_log.to(x.dtype).exp().reshape(-1, 1)
    if lower_bound is not None:
        return (lower_bound * torch.sigmoid(rate * x)).to(out_dtype)
    # logsigmoid(-x) is -softplus(x), without the cut-off at 20 that PyTorch's softplus has.
    return (rate * logsigmoid(-x)).to(out_dtype)


def kda_gate_cumsum(
    raw: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    chunk_size: int = 64,
    lower_bound: float | None = None,
    scale: float = 1.0,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Apply the gate to ``[B, T, H, K]``, then sum along time, restarting at each chunk of each sequence.

    The sum includes the token itself. With ``reverse`` it runs from the token to the end of its chunk.
    Rows outside every packed sequence are zero.
    """
    g = kda_gate(raw, A_log, dt_bias, lower_bound=lower_bound, out_dtype=working_dtype(raw))
    sums = torch.zeros_like(g)
    for span in spans(cu_seqlens, g.shape[1]):
        for begin in range(span.start, span.stop, chunk_size):
            rows = slice(begin, min(begin + chunk_size, span.stop))
            chunk = g[:, rows]
            sums[:, rows] = chunk.flip(1).cumsum(1).flip(1) if reverse else chunk.cumsum(1)
    return (scale * sums).to(out_dtype)
