"""One call of softmax attention as data."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import torch

import headwater as hw
from harness.calls import Call
from headwater import reference

QUERY_SIDE = ("q", "grad_o", "grad_lse")
KEY_SIDE = ("k", "v")
POOLS = ("cache_k", "cache_v")
_PLAIN_OPTIONS = ("alibi_slopes", "cu_seqlens", "cu_seqlens_k", "used_lengths", "used_lengths_k")
_CACHE_FIELDS = (*POOLS, "lengths", "page_table", "rows", "starts")


def deterministic_mode_hidden():
    """The `device` fixture poisons memory through that mode, which must not also choose our backward pass."""
    return mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=False)


@dataclass(frozen=True)
class AttentionCall(Call):
    """The fields of the cache, the rotary embedding and the dropout lie among the tensors and options.

    `grad_o` and `grad_lse` are what the backward pass starts from; with neither, the call is forward only.
    """

    op: str = "attention"
    default_splits: ClassVar[int | None] = None  # the path's

    @property
    def inputs(self):
        return [name for name in ("q", *KEY_SIDE) if name in self.tensors]

    @property
    def per_token(self):
        return [name for name in (*QUERY_SIDE, *KEY_SIDE) if name in self.tensors]

    def forward_only(self):
        return self.with_tensors(grad_o=None, grad_lse=None)

    def packed(self):
        """Return a dense call's sequences as a packed batch."""
        rows = torch.arange(len(self["q"]) + 1, device=self["q"].device)
        offsets = {"cu_seqlens": rows * self["q"].shape[1], "cu_seqlens_k": rows * self["k"].shape[1]}
        return self.map(lambda x: x.flatten(0, 1)[None], self.per_token).with_tensors(**offsets)

    def arguments(self):
        """Return the keyword arguments, with the small objects put together."""
        tensors, options = self.tensors, dict(self.options)
        options |= {name: tensors[name] for name in _PLAIN_OPTIONS if name in tensors}
        if self.default_splits and options.get("splits") is None:
            options["splits"] = self.default_splits
        if "dropout_state" in tensors:
            options["dropout"] = hw.Dropout(options["dropout"], tensors["dropout_state"])
        if "cache_k" in tensors:
            options["cache"] = hw.KVCache(*map(tensors.get, _CACHE_FIELDS))
        if "cos" in tensors:
            flags = (options.pop("interleaved"), options.pop("advance_queries"))
            options["rotary"] = hw.Rotary(tensors["cos"], tensors["sin"], *flags)
        return options

    def forward(self, function=None):
        """Return the outputs by name, and the cache as the call leaves it."""
        outputs = (function or hw.attention)(*(self[name] for name in self.inputs), **self.arguments())
        extras = [name for name in ("lse", "probabilities") if self.options.get(f"output_{name}")]
        results = dict(zip(["o", *extras], outputs if extras else [outputs], strict=True))
        return results | {name: self[name] for name in POOLS if name in self.tensors}

    def run(self, function=None):
        """Return those and the gradients. Only a function that is passed in sees the deterministic mode."""
        seeds = {name: self[f"grad_{name}"] for name in ("o", "lse") if f"grad_{name}" in self.tensors}
        if not seeds:
            return self.forward(function)
        leaves = self.map(lambda x: x.detach().requires_grad_(), self.inputs)
        with deterministic_mode_hidden() if function is None else nullcontext():
            outputs = leaves.forward(function)
            gradients = torch.autograd.grad(
                [outputs[name] for name in seeds],
                [leaves[name] for name in self.inputs],
                [seed.to(outputs[name].dtype) for name, seed in seeds.items()],
                materialize_grads=function is reference.attention,  # Ours must give zeros by itself.
            )
        results = {name: x.detach() for name, x in outputs.items()}
        return results | {f"d{name}": x for name, x in zip(self.inputs, gradients, strict=True)}

    def exact(self):
        """Return the float64 definition's results on the same rounded inputs, on the same device."""
        return self.map(lambda x: x.to(torch.float64, copy=True)).run(reference.attention)

    def plain(self):
        """Return what plain PyTorch gives: the definition, with every step in the inputs' dtype."""
        with mock.patch("headwater.reference._attention.working_dtype", lambda q: q.dtype):
            return self.map(torch.clone, POOLS).run(reference.attention)
