"""How each library is called. A contender gives the forward pass for a workload, or None if it has none."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata, util

import torch
from torch import Tensor

import headwater as hw
from headwater import reference

from .inputs import Inputs
from .workloads import Workload

Results = tuple[Tensor, Tensor | None]  # the output and the final state
Forward = Callable[[], Results]


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    forward: Callable[[Workload, Inputs], Forward | None]

    def installed(self) -> bool:
        return util.find_spec(self.module) is not None

    def version(self) -> str | None:
        """None for a peer that no workload has needed."""
        if self.module not in sys.modules:
            return None
        try:
            return getattr(sys.modules[self.module], "__version__", None) or metadata.version(self.module)
        except metadata.PackageNotFoundError:
            return "unknown"

    def prepare(self, workload: Workload, x: Inputs) -> Callable[[], dict[str, Tensor | None]] | None:
        """Return the whole call that the workload stands for. It gives outputs or gradients by name."""
        forward = self.forward(workload, x)
        if forward is None:
            return None
        if not workload.train:
            return lambda: dict(zip(("o", "state"), forward(), strict=True))
        names = (*(() if workload.op == "gate" else ("q", "k", "v", "beta")), "g", "A_log", "dt_bias")
        leaves = [getattr(x, name).requires_grad_() for name in names]

        def train() -> dict[str, Tensor | None]:
            gradients = torch.autograd.grad(forward()[0], leaves, x.output_gradient)
            return {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}

        return train


def _kda(op: Callable[..., Results], workload: Workload, x: Inputs) -> Forward:
    return partial(
        op,
        *(x.q, x.k, x.v, x.g, x.beta),
        initial_state=x.initial_state,
        output_final_state=not workload.train,
        cu_seqlens=x.cu_seqlens,
        qk_l2norm=True,
        gate=hw.Gate(x.A_log, x.dt_bias, x.lower_bound),
        beta_activation="sigmoid",
    )


def _headwater(workload: Workload, x: Inputs) -> Forward:
    if workload.op == "gate":
        return lambda: (hw.kda_gate(x.g, x.A_log, x.dt_bias, lower_bound=x.lower_bound), None)
    return _kda(hw.kda, workload, x)


def _fla(workload: Workload, x: Inputs) -> Forward | None:
    if workload.device != "cuda":
        return None
    # Its own Triton kernels, and not those of another library that it finds installed.
    os.environ.update(FLA_FLASH_KDA="0", FLA_TILELANG="0")
    if workload.op == "gate":
        gate = import_module("fla.ops.kda.gate").fused_kda_gate
        return lambda: (gate(x.g, x.A_log, x.dt_bias, lower_bound=x.lower_bound), None)
    ops = import_module("fla.ops.kda")
    chunked = partial(ops.chunk_kda, safe_gate=x.lower_bound is not None)
    return partial(
        ops.fused_recurrent_kda if workload.op == "decode" else chunked,
        *(x.q, x.k, x.v, x.g, x.beta),
        A_log=x.A_log,
        dt_bias=x.dt_bias,
        lower_bound=x.lower_bound,
        initial_state=x.initial_state,
        output_final_state=not workload.train,
        cu_seqlens=x.cu_seqlens,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )


def _flash_kda(workload: Workload, x: Inputs) -> Forward | None:
    if workload.device != "cuda" or workload.op != "kda" or workload.train or x.lower_bound is None:
        return None
    kernel = import_module("flash_kda").fwd
    state_shape = (workload.batch * len(workload.lengths), workload.heads, workload.dim, workload.dim)
    gate = {"A_log": x.A_log, "dt_bias": x.dt_bias.view(workload.heads, -1), "lower_bound": x.lower_bound}
    scale = workload.dim**-0.5

    def forward() -> Results:
        o, state = torch.empty_like(x.v), x.v.new_empty(state_shape, dtype=torch.float32)
        kernel(x.q, x.k, x.v, x.g, x.beta, scale, o, **gate, final_state=state, cu_seqlens=x.cu_seqlens)
        return o, state.mT  # It holds states as V x K.

    return forward


def _transformers(workload: Workload, x: Inputs) -> Forward | None:
    if workload.device != "cpu" or workload.op != "kda" or x.cu_seqlens is not None:
        return None
    model = import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    # The wrapper would send even CPU tensors to FLA, if that is installed.
    fallback: Callable[..., Results] = inspect.unwrap(model.chunk_kimi_delta_attention)

    def forward() -> Results:
        g = reference.kda_gate(x.g, x.A_log, x.dt_bias, lower_bound=x.lower_bound)
        options = {"output_final_state": not workload.train, "use_qk_l2norm_in_kernel": True}
        return fallback(x.q, x.k, x.v, g, x.beta.sigmoid(), **options)

    return forward


HEADWATER = Contender("headwater", "headwater", _headwater)
DEFINITION = Contender("definition", "headwater", partial(_kda, reference.kda))
PEERS = (
    Contender("FlashKDA", "flash_kda", _flash_kda),
    Contender("FLA", "fla", _fla),
    Contender("transformers", "transformers", _transformers),
)
