"""Prints what this build holds, then runs each op against its float64 definition."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

import headwater
from headwater import reference, runtime

_TOKENS, _HEADS, _DIM = 256, 4, 128
_KEY_HEADS, _PAGE_SIZE = 2, 16  # of attention

# The largest relative L2 error of an output, and of a gradient.
_LIMITS = {torch.float32: (2e-5, 1e-4), torch.bfloat16: (5e-3, 7e-3)}
_SOLVER_LIMITS = _LIMITS | {torch.float32: (1e-4, 1e-3)}  # a solve stops at its tolerance

Inputs = dict[str, Tensor]
Op = Callable[..., Sequence[Tensor]]
Limits = Mapping[torch.dtype, tuple[float, float]]


def _kda(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    return _fused(library.kda, x, x["g"], x["dt_bias"])


def _gated_delta(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    return _fused(library.gated_delta, x, x["head_g"], x["head_dt_bias"])


def _fused(op: Op, x: Inputs, g: Tensor, dt_bias: Tensor) -> Sequence[Tensor]:
    return op(x["q"], x["k"], x["v"], g, x["beta"], initial_state=x["state"], **_fused_options(x, dt_bias))


def _fused_options(x: Inputs, dt_bias: Tensor) -> dict[str, object]:
    return {"qk_l2norm": True, "gate": headwater.Gate(x["A_log"], dt_bias), "beta_activation": "sigmoid"}


def _dplr(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    op: Op = library.dplr
    return op(*(x[name] for name in ("q", "unit_k", "v", "a", "b", "w")), initial_state=x["state"])


def _rwkv7(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    op: Op = library.rwkv7
    inputs = (x[name] for name in ("q", "w", "unit_k", "v", "kk", "rate"))
    return op(*inputs, initial_state=x["state"], low_rank="key_rate")


def _mesa(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    inputs = (x[name] for name in ("q", "k", "v", "head_g", "beta", "lamb"))
    options = _fused_options(x, x["head_dt_bias"])
    o, state = library.mesa(*inputs, initial_state=(x["key_key"], x["state"]), **options)
    return o, *state


def _attention(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    op: Op = library.attention
    return op(x["q"], x["k"][:, :, :_KEY_HEADS], x["v"][:, :, :_KEY_HEADS], causal=True, output_lse=True)


def _paged_attention(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    """Fills the last slot of a cache whose pages lie in reverse order."""
    op: Op = library.attention
    device = x["q"].device
    page_table = torch.arange(_TOKENS // _PAGE_SIZE, device=device).flip(0)[None]
    k_pages, v_pages = x["pages"]
    cache = headwater.KVCache(k_pages, v_pages, torch.full((1,), _TOKENS - 1, device=device), page_table)
    k, v = (x[name][:, :, :_KEY_HEADS] for name in "kv")
    return op(x["q"], k, v, cache=cache, rotary=headwater.Rotary(x["cos"], x["sin"]), output_lse=True)


def _merge(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    op: Op = library.merge_attention
    return op([x["k"], x["v"]], x["lses"])


def _gate(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    return [library.kda_gate(x["g"], x["A_log"], x["dt_bias"], out_dtype=x["A_log"].dtype)]


def _cumsum(library: ModuleType, x: Inputs) -> Sequence[Tensor]:
    return [library.kda_gate_cumsum(x["g"], x["A_log"], x["dt_bias"], out_dtype=x["A_log"].dtype)]


def _output_gradient(output: Tensor) -> Tensor:
    """The output, and as much noise.

    With noise alone, A_log's gradient would be a sum of random signs. With the output alone, k's would lie
    mostly along k, and the norm would cancel it. Either way the error would measure the input.
    """
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device)
    return (output + noise * output.float().square().mean().sqrt()).to(output.dtype)


@dataclass(frozen=True)
class Check:
    """One call, which either `headwater` or `headwater.reference` can make."""

    name: str
    forward: Callable[[ModuleType, Inputs], Sequence[Tensor]]
    tokens: int = _TOKENS
    backward: bool = False
    limits: Limits = field(default_factory=_LIMITS.copy)

    def run(self, library: ModuleType, inputs: Inputs) -> Sequence[Tensor]:
        """Returns the outputs, or the inputs' gradients."""
        if not self.backward:
            return self.forward(library, inputs)
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        outputs = self.forward(library, leaves)
        seeds = [_output_gradient(output.detach()) for output in outputs]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]


def _three_ways(
    name: str, forward: Callable[[ModuleType, Inputs], Sequence[Tensor]], limits: Limits = _LIMITS
) -> Sequence[Check]:
    return (
        Check(f"{name} prefill", forward, limits=limits),
        Check(f"{name} train", forward, backward=True, limits=limits),
        Check(f"{name} decode", forward, tokens=1, limits=limits),
    )


_CHECKS = (
    *_three_ways("kda", _kda),
    *_three_ways("gated_delta", _gated_delta),
    *_three_ways("dplr", _dplr),
    *_three_ways("rwkv7", _rwkv7),
    *_three_ways("mesa", _mesa, _SOLVER_LIMITS),
    Check("attention prefill", _attention),
    Check("attention train", _attention, backward=True),
    Check("attention decode", _paged_attention, tokens=1),
    Check("merge_attention", _merge),
    Check("merge_attention train", _merge, backward=True),
    Check("kda_gate", _gate),
    Check("kda_gate train", _gate, backward=True),
    Check("kda_gate_cumsum", _cumsum),
)


def _draw_inputs(tokens: int, dtype: torch.dtype) -> Inputs:
    """As a model starts: slow channels beside steep ones."""
    torch.manual_seed(0)
    shape = (1, tokens, _HEADS, _DIM)
    dt_bias = torch.empty(_HEADS, _DIM).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
    unit_k, kk = normalize(torch.randn(2, *shape), dim=-1)
    rate = torch.randn(shape).sigmoid()
    values = {name: torch.randn(shape) for name in "qkvg"}
    values |= {name: torch.randn(shape[:3]) for name in ("beta", "head_g")}
    values |= {"unit_k": unit_k, "kk": kk, "rate": rate, "a": -kk, "b": kk * rate}
    return {name: x.to(dtype) for name, x in values.items()} | {
        "w": -math.exp(-0.5) * (torch.randn(shape) + dt_bias).sigmoid(),
        "state": torch.randn(1, _HEADS, _DIM, _DIM) / math.sqrt(_DIM),
        "A_log": torch.empty(_HEADS).uniform_(1, 16).log(),
        "dt_bias": dt_bias,
        "head_dt_bias": dt_bias[:, 0],
    }


def _draw_attention_inputs(tokens: int, dtype: torch.dtype) -> Inputs:
    angles = torch.arange(_TOKENS)[:, None] * 10000 ** -torch.arange(0, 1, 2 / _DIM)
    return {
        "pages": torch.randn(2, _TOKENS // _PAGE_SIZE, _PAGE_SIZE, _KEY_HEADS, _DIM).to(dtype),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "lses": torch.randn(2, 1, tokens, _HEADS),
    }


def _draw_mesa_inputs() -> Inputs:
    earlier_keys = normalize(torch.randn(1, _HEADS, _DIM, _DIM), dim=-1)
    key_key = earlier_keys.mT @ earlier_keys
    return {"key_key": (key_key + key_key.mT) / 2, "lamb": 0.25 + softplus(torch.randn(_HEADS, _DIM))}


def _worst_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = [(x.cpu().double() - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def _milliseconds(check: Check, inputs: Inputs) -> float:
    """The best wall-clock time of a few calls."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        if check.run(headwater, inputs)[0].is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def _report(check: Check, dtype: torch.dtype, devices: Sequence[str]) -> int:
    """Prints a row for each device, and returns how many failed."""
    inputs = (
        _draw_inputs(check.tokens, dtype) | _draw_attention_inputs(check.tokens, dtype) | _draw_mesa_inputs()
    )
    exact = check.run(reference, {name: x.double() for name, x in inputs.items()})
    limit = check.limits[dtype][check.backward]
    failures = 0
    for device in devices:
        moved = {name: x.to(device) for name, x in inputs.items()}
        error = _worst_error(check.run(headwater, moved), exact)
        passed = error <= limit
        failures += not passed
        print(
            f"{check.name:<23}{device:<8}{str(dtype).removeprefix('torch.'):<10}{error:>8.1e}{limit:>9.0e}"
            f"{_milliseconds(check, moved):>9.3f}  {'ok' if passed else 'FAILED'}",
            flush=True,
        )
    return failures


def _cuda_obstacle() -> str | None:
    if not runtime.built_with_cuda():
        return "not built; to get it, install again with nvcc on PATH"
    if not torch.cuda.is_available():
        return "built, but PyTorch sees no GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"built, but {torch.cuda.get_device_name()} is older than compute capability 8.0"
    return None


def _describe_gpu() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()}, sm_{major}{minor}, path {runtime.settings().cuda_path}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m headwater", description=__doc__)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="check only this one (default: all that work)"
    )
    chosen = parser.parse_args(argv).device
    obstacle = _cuda_obstacle()
    if chosen == "cuda" and obstacle:
        parser.error(f"CUDA is {obstacle}")
    devices = [chosen] if chosen else ["cpu"] if obstacle else ["cpu", "cuda"]

    print(f"headwater {headwater.__version__}, PyTorch {torch.__version__}")
    print(f"CPU   {runtime.active_cpu_isa()}, {torch.get_num_threads()} threads")
    print(f"CUDA  {obstacle or _describe_gpu()}")
    print(
        f"\n{_TOKENS} tokens, {_HEADS} heads of {_DIM}. The error is the worst relative L2 against float64.\n"
    )
    print(f"{'op':<23}{'device':<8}{'dtype':<10}{'error':>8}{'limit':>9}{'ms':>9}")
    failures = sum(_report(check, dtype, devices) for check in _CHECKS for dtype in _LIMITS)
    print(f"\nFailed checks: {failures}." if failures else "\nAll checks passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
