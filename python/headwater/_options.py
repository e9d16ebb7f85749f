"""Options that mean the same in every op."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

StateLayout = Literal["kv", "vk"]
BetaActivation = Literal["sigmoid", "double_sigmoid"]
LowRank = Literal["ab", "key_rate"]

# In the order of the C++ enumerators.
STATE_LAYOUTS = ("kv", "vk")
BETA_ACTIVATIONS = (None, "sigmoid", "double_sigmoid")
LOW_RANKS = ("ab", "key_rate")


@dataclass(frozen=True, eq=False)
class Gate:
    """Turns a raw gate into a log decay. With ``x = raw + dt_bias``::

        no lower_bound:  -exp(A_log) * softplus(x)
        lower_bound:     lower_bound * sigmoid(exp(A_log) * x)

    Attributes:
        A_log: ``[heads]``; None counts as 0.
        dt_bias: ``[heads, K]`` or ``[heads * K]``, but ``[heads]`` in ``gated_delta``; None counts as 0.
        lower_bound: negative and finite.
    """

    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None


def choose(op: str, name: str, value: object, choices: Sequence[object]) -> int:
    """The position of an option's value among its choices."""
    if value not in choices:
        wanted = ", ".join(repr(choice) for choice in choices[:-1])
        raise ValueError(f"{op}: {name} is {value!r}; expected {wanted} or {choices[-1]!r}")
    return choices.index(value)
