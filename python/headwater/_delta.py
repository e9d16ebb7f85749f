"""The delta-rule family: Kimi Delta Attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwater import _dispatch, _native, runtime
from headwater._options import BETA_ACTIVATIONS, STATE_LAYOUTS, BetaActivation, Gate, StateLayout, choose

_saved_bytes = _native.function("kda_saved_bytes")
_forward = _native.function("kda_forward")
_backward = _native.function("kda_backward")

_NO_GATE = Gate()


class _Call(NamedTuple):
    """The arguments that every op and native function below begins with."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
    gated: bool
    scale: float | None
    state_layout: int
    qk_l2norm: bool
    beta_activation: int


_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "Tensor? A_log, Tensor? dt_bias, float? lower_bound, bool gated, float? scale, int state_layout, "
    "bool qk_l2norm, int beta_activation"
)
_TENSORS = _Call._fields.index("lower_bound")
_FIELDS = len(_Call._fields)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    state_layout: StateLayout = "kv",
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    gate: Gate | None = None,
    beta_activation: BetaActivation | None = None,
    recompute: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention, for training, prefill and decoding. With a K x V state ``S`` per value head::

        Z   = diag(exp g_t) S
        S   = Z + beta_t k_t (v_t - Z^T k_t)^T
        o_t = scale * S^T q_t

    Args:
        q, k: ``[B, T, H, K]``. They and ``v`` share one of float32, float16 and bfloat16.
        v: ``[B, T, HV, V]``. Value head ``j`` uses key head ``j // (HV // H)``. K and V are 1 to 256.
        g: ``[B, T, HV, K]``: log decays from 0 down to -inf, or the raw gate if ``gate`` is given.
        beta: ``[B, T, HV]``, or ``[B, T, HV, V]`` if there is to be no backward pass.
        scale: multiplies ``q``; ``K ** -0.5`` by default.
        initial_state: float32, one row per sequence; None counts as zeros. It is not modified.
        output_final_state: whether to return the final state, or None in its place.
        state_layout: states are ``[N, HV, K, V]`` ("kv") or ``[N, HV, V, K]`` ("vk").
        cu_seqlens: ``[N + 1]`` offsets of packed sequences along time, on the tensors' device. B must be 1.
        qk_l2norm: first divide ``q`` and ``k`` by ``sqrt(sum(x ** 2) + 1e-6)``.
        gate: first turn ``g`` into log decays.
        beta_activation: first apply ``sigmoid`` or ``2 * sigmoid`` to ``beta``.
        recompute: keep only the inputs for the backward pass, which then repeats one scan.

    Returns:
        ``o``, like ``v``, and the final state in float32.
    """
    if gate is not None and not isinstance(gate, Gate):
        raise TypeError(f"kda: gate has type {type(gate).__name__}; expected a headwater.Gate or None")
    parameters = _NO_GATE if gate is None else gate
    layout = choose("kda", "state_layout", state_layout, STATE_LAYOUTS)
    activation = choose("kda", "beta_activation", beta_activation, BETA_ACTIVATIONS)
    tensors = (q, k, v, g, beta, initial_state, cu_seqlens, parameters.A_log, parameters.dt_bias)
    options = (parameters.lower_bound, gate is not None, scale, layout, qk_l2norm, activation)

    route = _dispatch.route(tensors)
    if route == _dispatch.DIRECT and v is not None:
        o = _native.empty_like(v)
        state = _empty_state(q, v, initial_state, cu_seqlens, layout) if output_final_state else None
        _native.run(_forward, (*tensors, *options, o, state, None))
        return o, state

    _dispatch.require_tensors("kda", _Call._fields[:_TENSORS], tensors, required=5)
    save = not recompute and _dispatch.needs_gradient(tensors)
    if save and route == _dispatch.DISPATCHED:
        # Only the library knows how much it saves, and asking would pin a compiled graph's dynamic sizes.
        save = _dispatch.has_static_shapes((q, v, cu_seqlens))
    o, state, _ = _kda[route](*tensors, *options, output_final_state, runtime._kernels if save else None)
    return o, state if output_final_state else None


def _empty_state(
    q: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None, layout: int
) -> Tensor | None:
    """The library checks inputs before results, so it is left to name whatever is wrong here."""
    if initial_state is not None:
        return _native.empty_like(initial_state)
    try:
        count, _, heads, value_dim = v.shape
        _, _, _, key_dim = q.shape
        if cu_seqlens is not None:
            (offsets,) = cu_seqlens.shape
            count = offsets - 1
    except ValueError:
        return None
    if count < 0:
        return None
    rows, columns = (value_dim, key_dim) if layout else (key_dim, value_dim)
    return v.new_empty(count, heads, rows, columns, dtype=torch.float32)


# The forward op. `saved_by` is None, or names the kernels that are to save intermediates.


def _empty_results(call: _Call, output_final_state: bool, saved_bytes: int) -> list[Tensor | None]:
    state = None
    if output_final_state:
        state = _empty_state(call.q, call.v, call.initial_state, call.cu_seqlens, call.state_layout)
    return [_native.empty_like(call.v), state, _native.allocate(call.v, saved_bytes)]


def _kda_real(*args: Any) -> tuple[Tensor, ...]:
    call, (output_final_state, saved_by) = _Call(*args[:_FIELDS]), args[_FIELDS:]
    if saved_by not in (None, runtime._kernels):
        raise RuntimeError(f"kda: the settings are {runtime._kernels}; expected {saved_by}, as when traced")
    results = _empty_results(call, output_final_state, _saved_bytes(*call) if saved_by else 0)
    _native.run(_forward, (*call, *results))
    return _dispatch.results(results, call.v)


def _kda_fake(*args: Any) -> tuple[Tensor, ...]:
    call, (output_final_state, saved_by) = _Call(*args[:_FIELDS]), args[_FIELDS:]
    saves = saved_by and all(map(_native.describable, call))
    saved_bytes = _saved_bytes(*map(_native.describe, call)) if saves else 0
    return _dispatch.results(_empty_results(call, output_final_state, saved_bytes), call.v)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.options = inputs[_TENSORS:_FIELDS]
    output_final_state, ctx.saved_by = inputs[_FIELDS:]
    _, state, saved = output
    ctx.save_for_backward(*inputs[:_TENSORS], saved)
    ctx.mark_non_differentiable(*((saved,) if output_final_state else (saved, state)))
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_o: Tensor | None, d_state: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    call = _Call(*tensors, *ctx.options)
    if d_o is None:
        d_o = call.v.new_zeros(call.v.shape[-1]).expand_as(call.v)
    wanted = dict(zip(_Call._fields, ctx.needs_input_grad, strict=False))
    backward = _kda_backward[_dispatch.route((*tensors, d_o, d_state))]
    found = backward(*call, d_o, d_state, saved, ctx.saved_by, [wanted[name] for name in _OPTIONAL])
    gradients = dict(zip(_DIFFERENTIABLE, found, strict=True))
    return (*(gradients[name] if needed else None for name, needed in wanted.items()), None, None)


# The backward op. It returns a gradient for each of _DIFFERENTIABLE; `wanted` selects among _OPTIONAL.

_OPTIONAL = ("initial_state", "A_log", "dt_bias")
_DIFFERENTIABLE = ("q", "k", "v", "g", "beta", *_OPTIONAL)


def _empty_gradients(call: _Call, wanted: list[bool]) -> list[Tensor | None]:
    asked = (True,) * (len(_DIFFERENTIABLE) - len(_OPTIONAL)) + tuple(wanted)
    inputs = (getattr(call, name) for name in _DIFFERENTIABLE)
    return [_native.empty_like(tensor) if ask else None for tensor, ask in zip(inputs, asked, strict=True)]


def _kda_backward_real(*args: Any) -> tuple[Tensor, ...]:
    call, (d_o, d_state, saved, saved_by, wanted) = _Call(*args[:_FIELDS]), args[_FIELDS:]
    gradients = _empty_gradients(call, wanted)
    if saved_by != runtime._kernels:
        saved = None  # other kernels cannot read it, so they recompute it
    _native.run(_backward, (*call, d_o, d_state, saved, *gradients))
    return _dispatch.results(gradients, call.q)


def _kda_backward_fake(*args: Any) -> tuple[Tensor, ...]:
    call = _Call(*args[:_FIELDS])
    return _dispatch.results(_empty_gradients(call, args[-1]), call.q)


_kda = _dispatch.define(
    f"kda({_CALL_SCHEMA}, bool output_final_state, str? saved_by) -> (Tensor, Tensor, Tensor)",
    _kda_real,
    _kda_fake,
    _differentiate,
    _setup_context,
)
_kda_backward = _dispatch.define(
    f"kda_backward({_CALL_SCHEMA}, Tensor d_o, Tensor? d_state, Tensor saved, str? saved_by, bool[] wanted)"
    f" -> ({', '.join(['Tensor'] * len(_DIFFERENTIABLE))})",
    _kda_backward_real,
    _kda_backward_fake,
    _dispatch.no_gradient("kda: double backward is not supported"),
)
