"""A small byte-level language model, with any of Headwater's token mixers."""

from types import ModuleType

import torch
from torch import Tensor, nn

import headwater as hw

from .mixers import MIXERS, Memory

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mixer = mixer
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.SiLU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        mixed, updated = self.mixer(self.norm(x), memory)
        x = x + mixed
        return x + self.mlp(x), updated


class LanguageModel(nn.Module):
    """`mixer` names an op of `library`, which is headwater or headwater.reference."""

    def __init__(
        self,
        mixer: str = "kda",
        library: ModuleType = hw,
        *,
        width: int = 128,
        heads: int = 2,
        layers: int = 3,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        op = getattr(library, mixer)
        self.blocks = nn.ModuleList(Block(width, MIXERS[mixer](width, heads, op)) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor, memories: list[Memory] | None = None) -> tuple[Tensor, list[Memory]]:
        """Return logits for the byte after each of [batch, time] bytes, and memories to go on from."""
        updated = []
        # On a GPU, bf16 puts the model on tensor cores.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            x = self.embedding(tokens)
            for index, block in enumerate(self.blocks):
                x, memory = block(x, memories[index] if memories else None)
                updated.append(memory)
            return self.head(x).float(), updated
