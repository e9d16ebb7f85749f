"""Token mixers for hybrid language models: training, prefill and decoding, on the GPU and the CPU."""

from headwater import reference, runtime
from headwater._delta import kda
from headwater._gate import kda_gate, kda_gate_cumsum
from headwater._options import BetaActivation, Gate, StateLayout

__version__ = "0.1.0"

__all__ = [
    "BetaActivation",
    "Gate",
    "StateLayout",
    "kda",
    "kda_gate",
    "kda_gate_cumsum",
    "reference",
    "runtime",
]
