"""Registration with PyTorch's dispatcher, and when a call may go around it."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

_library = torch.library.Library("headwater", "DEF")

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Registers ``headwater::<schema>`` and returns the op."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    op = getattr(torch.ops.headwater, name).default
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    return op


def no_gradient(message: str) -> Callable[..., NoReturn]:
    """The backward rule of an op that has none."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(message)

    return refuse


def unobserved(first: Tensor, *rest: Tensor | None) -> bool:
    """Whether nothing needs to see this call: no autograd, compiler, mode, transform or tensor subclass.

    The dispatcher costs more than a decoding step's kernel, so such a call goes straight to the library.
    """
    if _is_compiling() or _dispatch_modes() or _function_modes() or _transforms() or _jit_tracing():
        return False
    recording = _is_grad_enabled()
    for tensor in (first, *rest):
        if tensor is not None:
            kind = type(tensor)
            if (kind is not Tensor and kind is not Parameter) or (recording and tensor.requires_grad):
                return False
    return first is not None and not first.is_meta


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def require_tensors(op: str, required: dict[str, object], optional: dict[str, object]) -> None:
    """Gives our wording to what the dispatcher would refuse in its own."""
    for name, value in (required | optional).items():
        if not isinstance(value, Tensor) and (value is not None or name in required):
            raise TypeError(f"{op}: {name} has type {type(value).__name__}; expected a tensor")


def results(tensors: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None, so an empty tensor stands for each result that was not asked for."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)
