"""What is measured of softmax attention."""

import math
from dataclasses import dataclass, replace

import torch

from .workloads import PACKED_LENGTHS, Workload


@dataclass(frozen=True)
class Attention(Workload):
    """`lengths` and `heads` are the queries', and `group` of those heads share their keys and values."""

    causal: bool = True
    window: int | None = None  # keys to the left
    alibi: bool = False
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    cached: tuple[int, ...] = ()  # each sequence's keys, which are all in a cache before the call
    page_size: int | None = None  # None is a contiguous cache

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return self.lengths * self.batch

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.cached or self.query_lengths

    @property
    def input_bytes(self) -> int:
        queries = math.prod(self.shape[:3]) * self.dim
        keys_and_values = sum(self.key_lengths) * self.key_shape[2] * (self.dim + self.shape[3])
        return self.dtype.itemsize * (queries + keys_and_values)

    @property
    def scores(self) -> int:
        """How many pairs of a query and a key see each other, in one head."""
        reach = math.inf if self.window is None else self.window
        total = 0.0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            for own in range(keys - queries, keys):
                total += min(own, reach) + (1 if self.causal else keys - own)
        return int(total)

    @property
    def traffic(self) -> int:
        output_bytes = math.prod(self.shape) * self.dtype.itemsize
        return 3 * (self.input_bytes + output_bytes) if self.train else self.input_bytes + output_bytes

    @property
    def flop(self) -> int:
        """Backward finds the scores again, and then the gradients of the weights, of v, of q and of k."""
        key_products, value_products = (4, 3) if self.train else (1, 1)
        return 2 * self.scores * self.heads * (key_products * self.dim + value_products * self.shape[3])

    def describe(self) -> str:
        queries = f"{self.batch} x {'+'.join(map(str, self.lengths))}"
        if self.cached:
            queries += f" over {' to '.join(map(str, sorted({min(self.cached), max(self.cached)})))} keys"
        size = f"{self.dim} x {self.value_dim}" if self.value_dim else self.dim
        features = {
            "causal": self.causal and not self.decoding,
            f"{self.window} keys to the left": self.window,
            "ALiBi": self.alibi,
            f"softcap {self.softcap}": self.softcap,
            f"dropout {self.dropout}": self.dropout,
            "deterministic": self.deterministic,
            f"shuffled pages of {self.page_size}": self.page_size,
        }
        heads = f"{self.heads}:{self.key_shape[2]} heads of {size}"
        return ", ".join([queries, heads, *(text for text, present in features.items() if present)])

    def extremes(self) -> list[Workload]:
        return []


def _and_training(workload: Attention) -> tuple[Attention, Attention]:
    return workload, replace(workload, name=f"{workload.name}-train", train=True)


_CAUSAL = Attention("attn-causal", "attention", 2, (8192,), 32, group=4)
_PACKED = replace(_CAUSAL, name="attn-varlen", batch=1, lengths=PACKED_LENGTHS)
_AFTER_A_PREFIX = tuple(4096 + length for length in PACKED_LENGTHS)
_DECODE = replace(_CAUSAL, batch=64, lengths=(1,), page_size=16)
_RAGGED = tuple(round(2 ** (7 + 8 * (37 * n % 64) / 63)) for n in range(64))  # log-uniform, in no order
_ON_CPU = Attention("cpu-attn", "attention", 1, (2048,), 16, group=4, device="cpu", dtype=torch.float32)

SPEED = (
    *_and_training(_CAUSAL),
    replace(_CAUSAL, name="attn-full", heads=16, group=1, causal=False),
    *_and_training(Attention("attn-d64", "attention", 8, (2048,), 32, 64)),
    *_and_training(Attention("attn-d192", "attention", 2, (8192,), 16, 192, 128)),
    *_and_training(Attention("attn-d256", "attention", 2, (8192,), 16, 256, group=8)),
    *_and_training(_PACKED),
    *_and_training(replace(_CAUSAL, name="attn-window1k", window=1024)),
    *_and_training(replace(_CAUSAL, name="attn-window4k", window=4096)),
    *_and_training(replace(_CAUSAL, name="attn-alibi", alibi=True)),
    *_and_training(replace(_CAUSAL, name="attn-softcap", softcap=30.0)),
    *_and_training(replace(_CAUSAL, name="attn-dropout", dropout=0.1)),
    replace(_CAUSAL, name="attn-deterministic-train", train=True, deterministic=True),
    replace(_PACKED, name="attn-prefix-page16", cached=_AFTER_A_PREFIX, page_size=16),
    replace(_PACKED, name="attn-prefix-page1", cached=_AFTER_A_PREFIX, page_size=1),
    replace(_DECODE, name="decode-attn-paged", cached=(4096,) * 64),
    replace(_DECODE, name="decode-attn-ragged", cached=_RAGGED),
    replace(_DECODE, name="decode-attn-long", batch=1, cached=(131072,), page_size=None),
    *_and_training(_ON_CPU),
    replace(_ON_CPU, name="cpu-attn-bf16", dtype=torch.bfloat16),
    replace(_ON_CPU, name="cpu-attn-decode", lengths=(1,), cached=(16384,), dtype=torch.bfloat16),
)

ACCURACY = tuple(
    Attention(f"attn-{name}", "attention", 1, (1024,), 8, group=4, dtype=dtype)
    for name, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}.items()
)
