"""Each op's plain definition in PyTorch.

These have the signatures of the fast ops, run on any device and are differentiable. They compute in
float64 when given float64, and in float32 otherwise. They are documentation and the tests' oracle:
they check no arguments, they are slow, and the library never falls back to them.
"""

from headwater.reference._attention import attention, merge_attention
from headwater.reference._delta import dplr, gated_delta, kda, rwkv7
from headwater.reference._dropout import dropout_mask
from headwater.reference._gate import kda_gate, kda_gate_cumsum
from headwater.reference._mesa import mesa

__all__ = [
    "attention",
    "dplr",
    "dropout_mask",
    "gated_delta",
    "kda",
    "kda_gate",
    "kda_gate_cumsum",
    "merge_attention",
    "mesa",
    "rwkv7",
]
