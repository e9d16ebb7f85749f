"""Recipes for KDA's inputs, and the check of one recipe against the definition."""

import math
from dataclasses import dataclass, fields
from functools import lru_cache

import torch
from torch.nn.functional import normalize

from harness import accuracy
from harness.calls import Call
from headwater import reference

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPE_NAMES = {FP32: "fp32", FP16: "fp16", BF16: "bf16", torch.int32: "int32", torch.int64: "int64"}

DECAYS = (0.0, -1e-4, -1.0, -3.0, -5.0, -6.0, -20.0, -100.0, -1e4, -math.inf)
LOWER_BOUNDS = {"softplus": None, "bounded": -5.0, "deeply-bounded": -30.0}
BETA_LOGITS = {"ordinary": 0.0, "small": -4.0, "near-max": 5.0}


@dataclass(frozen=True)
class Case:
    """A call, described by how it differs from a small and ordinary one."""

    dtype: torch.dtype = BF16
    g_dtype: torch.dtype | None = None  # fp32 for a log decay, and `dtype` for a raw gate
    beta_dtype: torch.dtype | None = None
    batch: int = 1
    tokens: int = 83  # one whole block, one whole chunk and a little more
    heads: int = 2
    group: int = 1  # value heads to each key head
    key_dim: int = 64
    value_dim: int = 48
    offsets: tuple | None = None
    offsets_dtype: torch.dtype = torch.int32

    decay: str | float = "ordinary"  # see _log_decay
    keys: str = "random"  # see _keys
    beta: str = "ordinary"  # see BETA_LOGITS
    beta_per_channel: bool = False

    gate: str | None = None  # see LOWER_BOUNDS; it takes the place of `decay`
    l2norm: bool = False
    beta_activation: str | None = None
    scale: float | None = None
    layout: str = "kv"
    initial_state: bool = True
    final_state: bool = True
    backward: bool = True
    recompute: bool = False

    def __str__(self):
        def show(value):
            return "_".join(map(str, value)) if isinstance(value, tuple) else DTYPE_NAMES.get(value, value)

        changed = (f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        return "-".join([show(self.dtype), *(f"{name}:{show(getattr(self, name))}" for name in changed)])

    @property
    def limits(self):
        if self.dtype == FP32:
            sixteen_bit_gradient = {self.g_dtype, self.beta_dtype} & {FP16, BF16}
            return limits_of_own_dtype if sixteen_bit_gradient else accuracy.FP32
        if self.keys != "random":
            return accuracy.PARALLEL_KEYS
        return accuracy.SLOW_DECAY if (self.decay, self.beta) == ("slow", "small") else accuracy.ORDINARY


# As a model calls it: everything fused.
FUSED = {"gate": "softplus", "l2norm": True, "beta_activation": "sigmoid"}


def limits_of_own_dtype(result):
    """For fp32 arithmetic, whose results are only as coarse as their storage."""
    return accuracy.FP32 if result.dtype == FP32 else accuracy.ORDINARY


def gate_parameters(heads, key_dim):
    """Draw A_log and dt_bias as a model starts them, with slow channels beside steep ones."""
    a_log = torch.empty(heads).uniform_(1, 16).log()
    dt = torch.empty(heads, key_dim).uniform_(math.log(0.001), math.log(0.1)).exp()
    return a_log, dt.expm1().log()


def _log_decay(kind, shape):
    _, tokens, heads, key_dim = shape
    mixed_over = {"channels": (key_dim,), "heads": (heads, 1), "time": (tokens, 1, 1), "everything": shape}
    if kind in mixed_over:
        count = math.prod(mixed_over[kind])
        picks = torch.randperm(max(count, len(DECAYS)))[:count] % len(DECAYS)
        return torch.tensor(DECAYS)[picks].reshape(mixed_over[kind]).expand(shape).contiguous()
    slow = -0.002 * torch.rand(shape)
    match kind:
        case "ordinary":
            return reference.kda_gate(torch.randn(shape), *gate_parameters(heads, key_dim))
        case "slow":
            return slow
        case "spikes":  # A difference of running sums loses the slow decay that follows a steep one.
            return torch.where(torch.rand(shape) < 0.02, -1e4, 50 * slow)
        case "resets":  # Some chunks are mild and some are not.
            return slow.index_fill(1, torch.arange(21, max(tokens, 21), 43), -math.inf)
        case "ramp":  # Crosses, chunk by chunk, whatever threshold a fast path has.
            return -torch.linspace(0, 8, tokens)[:, None, None] * (1 + 100 * slow)
    return torch.full(shape, kind)


def _keys(kind, shape):
    batch, tokens, heads, key_dim = shape
    base = torch.randn(batch, 1, heads, key_dim).expand(shape)
    signs = 1 - 2 * (torch.arange(tokens) % 2)[:, None, None]
    match kind:
        case "random":
            return torch.randn(shape)
        case "identical":
            return base.contiguous()
        case "alternating":
            return (base * signs).contiguous()
        case "nearly-parallel":
            return base + 0.1 * torch.randn(shape)
        case "alike-at-times":  # Blocks of 64 tokens with some, all and none of their chunks alike.
            times = torch.arange(tokens)[:, None, None]
            alike = (times % 48 < 16) & (times < 64) | (times // 64 == 1)
            return torch.where(alike, base + 0.1 * torch.randn(shape), torch.randn(shape))
        case "low-rank":
            return torch.randn(batch, tokens, heads, 3) @ torch.randn(3, key_dim)
    raise ValueError(kind)


@lru_cache(maxsize=8)
def make_call(case):
    """Draw the case's inputs on the CPU. They are shared, so copy one before changing it."""
    torch.manual_seed(0)
    value_heads = case.heads * case.group
    key_shape = (case.batch, case.tokens, case.heads, case.key_dim)
    gate_shape = (case.batch, case.tokens, value_heads, case.key_dim)
    value_shape = (case.batch, case.tokens, value_heads, case.value_dim)
    sequences = case.batch if case.offsets is None else len(case.offsets) - 1
    state_dims = (case.key_dim, case.value_dim) if case.layout == "kv" else (case.value_dim, case.key_dim)
    state_shape = (sequences, value_heads, *state_dims)

    q, k, v = torch.randn(key_shape), _keys(case.keys, key_shape), torch.randn(value_shape)
    if not case.l2norm:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    beta = torch.randn(value_shape if case.beta_per_channel else value_shape[:3]) + BETA_LOGITS[case.beta]
    tensors = {"q": q.to(case.dtype), "k": k.to(case.dtype), "v": v.to(case.dtype)}
    tensors["beta"] = (beta if case.beta_activation else beta.sigmoid()).to(case.beta_dtype or case.dtype)
    options = {
        "scale": case.scale,
        "output_final_state": case.final_state,
        "state_layout": case.layout,
        "qk_l2norm": case.l2norm,
        "beta_activation": case.beta_activation,
        "recompute": case.recompute,
    }
    if case.gate:
        tensors["g"] = torch.randn(gate_shape).to(case.g_dtype or case.dtype)
        tensors["A_log"], tensors["dt_bias"] = gate_parameters(value_heads, case.key_dim)
        options["lower_bound"] = LOWER_BOUNDS[case.gate]
    else:
        tensors["g"] = _log_decay(case.decay, gate_shape).to(case.g_dtype or FP32)
    if case.offsets is not None:
        tensors["cu_seqlens"] = torch.tensor(case.offsets, dtype=case.offsets_dtype)
    # The state and its gradient are about as large as the tokens make them, so that neither hides the other.
    if case.initial_state:
        tensors["initial_state"] = torch.randn(state_shape) * 2 / math.sqrt(case.key_dim)
    call = Call(tensors, options)
    if not case.backward:
        return call
    grad_state = torch.randn(state_shape) * 4 / case.key_dim if case.final_state else None
    return call.with_tensors(grad_o=output_gradient(call), grad_state=grad_state)


def output_gradient(call):
    """Draw noise, and with A_log add the gradient of a squared loss.

    dA_log is one sum a head. Under pure noise it is a sum of random signs, as likely to land near zero as
    anywhere, and its relative error then measures the draw and not the kernel.
    """
    gradient = torch.randn(call["v"].shape)
    if "A_log" in call.tensors:
        o = call.forward(reference.kda)["o"].float()
        gradient += o / o.square().mean().sqrt().clamp(min=1e-30)
    return gradient.to(call["v"].dtype)


@lru_cache(maxsize=8)
def exact(case):
    return make_call(case).exact()


def check(case, device, change=lambda call: call):
    """Hold a case to its limits, after a change that should leave the results as they are."""
    __tracebackhide__ = True
    call = change(make_call(case).to(device))
    results = call.run()
    dtypes = {"o": case.dtype, "state": FP32} | {f"d{name}": x.dtype for name, x in call.tensors.items()}
    assert {name: x.dtype for name, x in results.items()} == {name: dtypes[name] for name in results}
    accuracy.assert_accurate(results, exact(case), case.limits)
    return results
