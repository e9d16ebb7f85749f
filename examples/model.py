"""A small byte-level language model, with any of Headwater's token mixers or a hybrid of two."""

from collections.abc import Callable
from itertools import cycle, islice
from types import ModuleType

import torch
from torch import Tensor, nn

import headwater as hw

from .attention import Attention, Past
from .mixers import Dplr, GatedDelta, Kda, Memory, Mesa, Rwkv7

BYTES = 256

# By the names of their ops.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "kda": Kda,
    "gated_delta": GatedDelta,
    "dplr": Dplr,
    "rwkv7": Rwkv7,
    "mesa": Mesa,
    "attention": Attention,
}
# The ops that a model's layers take in turn.
MIXERS = {"hybrid": ("kda", "kda", "attention")} | {op: (op,) for op in LAYERS}


class Block(nn.Module):
    def __init__(self, width: int, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mixer = mixer
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.SiLU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor, memory: Memory | Past | None) -> tuple[Tensor, Memory | Past]:
        mixed, updated = self.mixer(self.norm(x), memory)
        x = x + mixed
        return x + self.mlp(x), updated


class LanguageModel(nn.Module):
    """`mixer` is one of MIXERS, and `library` is headwater or headwater.reference."""

    def __init__(
        self,
        mixer: str = "hybrid",
        library: ModuleType = hw,
        *,
        width: int = 128,
        heads: int = 2,
        layers: int = 3,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        ops = islice(cycle(MIXERS[mixer]), layers)
        self.blocks = nn.ModuleList(
            Block(width, LAYERS[op](width, heads, getattr(library, op))) for op in ops
        )
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))

    def forward(
        self, tokens: Tensor, memories: list[Memory | Past] | None = None
    ) -> tuple[Tensor, list[Memory | Past]]:
        """Return logits for the byte after each of [batch, time] bytes, and memories to go on from."""
        updated = []
        # On a GPU, bf16 puts the model on tensor cores.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            x = self.embedding(tokens)
            for index, block in enumerate(self.blocks):
                x, memory = block(x, memories[index] if memories else None)
                updated.append(memory)
            return self.head(x).float(), updated
