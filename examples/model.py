"""A small byte-level language model that mixes tokens with Kimi Delta Attention."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

import headwater as hw

Kda = Callable[..., tuple[Tensor, Tensor | None]]

BYTES = 256
TAPS = 4  # of the short convolution


class Memory(NamedTuple):
    """All that a layer keeps of the text so far. Its size does not grow with the text."""

    recent: Tensor  # the convolution's last inputs
    state: Tensor | None


class Mixer(nn.Module):
    def __init__(self, width: int, heads: int, kda: Kda) -> None:
        super().__init__()
        self.heads, self.kda = heads, kda
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.convolution = nn.Conv1d(3 * width, 3 * width, TAPS, groups=3 * width, bias=False)
        self.decay = nn.Linear(width, width, bias=False)
        self.beta = nn.Linear(width, heads)
        self.norm = nn.RMSNorm(width // heads, eps=1e-5)
        self.out = nn.Linear(width, width, bias=False)
        # Some channels start out remembering a byte or two, and some hundreds.
        step = torch.empty(width).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        qkv = self.qkv(x)
        recent, state = memory or (qkv.new_zeros(len(x), TAPS - 1, qkv.shape[-1]), None)
        window = torch.cat([recent, qkv], dim=1)
        q, k, v = silu(self.convolution(window.mT)).mT.unflatten(-1, (3, self.heads, -1)).unbind(2)

        # The same call trains, reads a prompt and decodes. Its inputs are raw, strided views.
        o, state = self.kda(
            q,
            k,
            v,
            self.decay(x).unflatten(-1, (self.heads, -1)),
            self.beta(x),
            initial_state=state,
            qk_l2norm=True,
            gate=hw.Gate(self.A_log, self.dt_bias),
            beta_activation="sigmoid",
        )
        return self.out(self.norm(o.float()).flatten(2)), Memory(window[:, 1 - TAPS :], state)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, kda: Kda) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mixer = Mixer(width, heads, kda)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.SiLU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        mixed, updated = self.mixer(self.norm(x), memory)
        x = x + mixed
        return x + self.mlp(x), updated


class LanguageModel(nn.Module):
    """`kda` is headwater.kda, or anything with its signature."""

    def __init__(self, kda: Kda = hw.kda, *, width: int = 128, heads: int = 2, layers: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(width, heads, kda) for _ in range(layers))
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
