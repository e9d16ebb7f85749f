"""What is measured."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

# Rates that an H100 80GB HBM3 sustains on a large copy and a large bf16 matrix product.
BYTES_PER_SECOND = 3.0e12
FLOP_PER_SECOND = 790e12

Values = Literal["ordinary", "no-decay", "decay-20", "slow-decay", "parallel-keys"]


@dataclass(frozen=True)
class Workload:
    """One call, as a model makes it: the L2 norm, the gate and beta's sigmoid all happen inside."""

    name: str
    op: Literal["kda", "decode", "gate"]
    batch: int
    lengths: tuple[int, ...]  # more than one are packed
    heads: int
    dim: int = 128
    lower_bound: float | None = None  # None is the softplus gate
    train: bool = False  # forward plus backward; otherwise forward, with the final state
    wall_clock: bool = False  # so short that the host's time counts
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    values: Values = "ordinary"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, sum(self.lengths), self.heads, self.dim

    @property
    def floor_ms(self) -> float | None:
        """An H100's time for the fewest bytes or for the matrix work, whichever is longer."""
        if self.device != "cuda":
            return None
        elements = self.batch * sum(self.lengths) * self.heads * self.dim
        size, fp32 = self.dtype.itemsize, torch.float32.itemsize
        # A token reads the state with k, writes to it, and reads it with q. Backward is twice that.
        flop = 6 * self.dim * elements * (3 if self.train else 1)
        if self.op == "gate":
            flop, traffic = 0, elements * (3 * size + 2 * fp32 if self.train else size + fp32)
        elif self.op == "decode":
            traffic = 2 * elements * self.dim * fp32  # the state, in and out
        else:
            # q, k, v, g and o; then those four inputs again, and all five gradients.
            traffic = elements * size * (14 if self.train else 5)
        return 1e3 * max(traffic / BYTES_PER_SECOND, flop / FLOP_PER_SECOND)

    def extremes(self) -> list["Workload"]:
        """The same call with the values for which a kernel may take a slower route."""
        kinds: tuple[Values, ...] = () if self.op == "gate" else ("no-decay", "decay-20", "parallel-keys")
        return [replace(self, values=kind) for kind in kinds]


SPEED = (
    Workload("kda-prefill", "kda", 1, (8192,), 96, lower_bound=-5.0),
    Workload("kda-varlen", "kda", 1, (1300, 547, 2048, 963, 271, 3063), 96, lower_bound=-5.0),
    Workload("kda-long", "kda", 1, (32768,), 8, lower_bound=-5.0),
    Workload("kda-bounded-fwd", "kda", 4, (4096,), 32, lower_bound=-5.0),
    Workload("kda-bounded-train", "kda", 4, (4096,), 32, lower_bound=-5.0, train=True),
    Workload("kda-free-fwd", "kda", 4, (4096,), 32),
    Workload("kda-free-train", "kda", 4, (4096,), 32, train=True),
    Workload("kda-short", "kda", 1, (256,), 32, lower_bound=-5.0, wall_clock=True),
    Workload("gate-fwd", "gate", 4, (4096,), 32),
    Workload("gate-train", "gate", 4, (4096,), 32, train=True),
    Workload("decode-kda", "decode", 128, (1,), 32),
    Workload("decode-kda-one", "decode", 1, (1,), 32, wall_clock=True),
    Workload("cpu-kda", "kda", 1, (2048,), 16, device="cpu", dtype=torch.float32),
    Workload("cpu-kda-train", "kda", 1, (2048,), 16, device="cpu", dtype=torch.float32, train=True),
)

_HARD_VALUES: tuple[Values, ...] = ("ordinary", "slow-decay", "parallel-keys")

ACCURACY = tuple(
    Workload(f"{gate}-{values}", "kda", 1, (1024,), 4, lower_bound=lower_bound, values=values)
    for gate, lower_bound in (("bounded", -5.0), ("free", None))
    for values in _HARD_VALUES
)
