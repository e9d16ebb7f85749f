"""Wrong calls as data: what differs from a good call, and the error that it must raise."""

from dataclasses import is_dataclass

import pytest
import torch

import headwater as hw

ANY_FLOAT = "float32, float16 or bfloat16"


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def wrong(error, message, **changes):
    return changes, error, message


def wrong_shape(name, shape, wanted, **others):
    changes = {name: torch.zeros(shape), **others}
    return wrong(ValueError, f"{name} has shape {shape}; expected {wanted}", **changes)


def each_error(errors):
    ids = [message.partition(";")[0] for *_, message in errors]
    return pytest.mark.parametrize(("changes", "error", "message"), errors, ids=ids)


each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def place(value, device, training):
    if is_dataclass(value):
        return type(value)(*(place(field, device, training) for field in vars(value).values()))
    if isinstance(value, tuple):
        return tuple(place(each, device, training) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, copy=True).requires_grad_(training and value.is_floating_point())


def refusal(op, arguments, error, device, training=False):
    """The message of the error that the call must raise."""
    placed = {name: place(value, device, training) for name, value in arguments.items()}
    with hw.runtime.override(check=True), pytest.raises(error) as caught:
        op(**placed)
    return str(caught.value)
