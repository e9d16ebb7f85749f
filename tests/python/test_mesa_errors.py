"""A wrong call of MesaNet raises an error that names the argument, what came and what is wanted."""

import math

import pytest
import torch
from harness.errors import ANY_FLOAT, each_error, offsets, place, refusal, wrong, wrong_shape
from harness.paths import DEFAULT_PATHS
from torch import ones, zeros

import headwater as hw

pytestmark = pytest.mark.paths(*DEFAULT_PATHS)

# B = 1, T = 5, H = 2, K = 8 and V = 6.
CALL = {
    **{name: zeros(1, 5, 2, 6 if name == "v" else 8) for name in "qkv"},
    "g": zeros(1, 5, 2),
    "beta": zeros(1, 5, 2),
    "lamb": ones(2, 8),
}
KEY_KEY, KEY_VALUE = zeros(1, 2, 8, 8), zeros(1, 2, 8, 6)


def wrong_lamb(value, shown, dtype=torch.float32):
    lamb = ones(8, 2, dtype=dtype).T
    lamb[1, 5] = value
    return wrong(
        ValueError, f"lamb is {shown} at index [1, 5]; expected a positive, finite number", lamb=lamb
    )


def wrong_state(error, message, *state, **others):
    return wrong(error, f"initial_state{message}", initial_state=state, **others)


# fmt: off
ERRORS = [
    wrong_shape("q", [5, 2, 8], "[B, T, H, K]"),
    wrong_shape("q", [1, 5, 2, 257], "a head size K from 1 to 256"),
    wrong_shape("k", [1, 5, 2, 7], "[B, T, H, K] = [1, 5, 2, 8]"),
    wrong_shape("v", [1, 5, 4, 6], "[B, T, H, V] = [1, 5, 2, *]"),
    wrong_shape("v", [1, 5, 2, 257], "a head size V from 1 to 256"),
    wrong_shape("g", [1, 5, 2, 8], "[B, T, H] = [1, 5, 2]"),
    wrong_shape("beta", [2, 8], "[B, T, H] = [1, 5, 2]", lamb=CALL["beta"]),  # the two swapped
    wrong_shape("lamb", [16], "[H, K] = [2, 8]"),
    wrong(TypeError, "k has dtype bfloat16; expected float32, like q", k=CALL["k"].bfloat16()),
    wrong(TypeError, f"lamb has dtype int32; expected {ANY_FLOAT}", lamb=CALL["lamb"].int()),
    wrong(TypeError, "lamb has type float; expected a tensor", lamb=1.0),
    wrong_lamb(0.0, "0"),
    wrong_lamb(-0.5, "-0.5", torch.float16),
    wrong_lamb(-2.0, "-2", torch.bfloat16),
    wrong_lamb(math.nan, "nan"),
    wrong_lamb(math.inf, "inf"),
    wrong(TypeError, "initial_state has type Tensor; expected a pair of tensors", initial_state=KEY_VALUE),
    wrong_state(ValueError, " has length 1; expected a pair of tensors", KEY_KEY),
    wrong_state(TypeError, ".key_value is None; expected a tensor", KEY_KEY, None),
    wrong_state(TypeError, ".key_key has dtype float16; expected float32", KEY_KEY.half(), KEY_VALUE),
    wrong_state(ValueError, ".key_key has shape [1, 2, 8, 6]; expected [N, H, K, K] = [1, 2, 8, 8]",
                KEY_VALUE, KEY_KEY),
    wrong_state(ValueError, ".key_key has shape [1, 2, 8, 8]; expected [N, H, K, K] = [2, 2, 8, 8]",
                KEY_KEY, KEY_VALUE, cu_seqlens=offsets(0, 2, 5)),
    wrong_state(ValueError, ".key_value has shape [1, 2, 8, 6]; expected [N, H, V, K] = [1, 2, 6, 8]",
                KEY_KEY, KEY_VALUE, state_layout="vk"),
    wrong(TypeError, "solver has type int; expected a headwater.Solver or None", solver=30),
    wrong(ValueError, "solver.max_steps is 0; expected at least 1", solver=hw.Solver(max_steps=0)),
    *(wrong(ValueError, f"solver.tolerance is {value}; expected a finite number that is not negative",
            solver=hw.Solver(tolerance=value)) for value in (-0.5, math.nan)),
    wrong(ValueError, "scale is inf; expected a finite number", scale=math.inf),
    wrong(ValueError, "dt_bias has shape [16]; expected [heads] = [2]", gate=hw.Gate(dt_bias=zeros(16))),
]
# fmt: on


@each_error(ERRORS)
def test_wrong_calls(changes, error, message, device):
    for training in (False, True):
        assert refusal(hw.mesa, CALL | changes, error, device, training) == f"mesa: {message}"


def test_the_cpu_always_checks_lamb():
    with hw.runtime.override(check=False), pytest.raises(ValueError, match="mesa: lamb is 0"):
        hw.mesa(**CALL | {"lamb": zeros(2, 8)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_tiny_lamb_passes_the_check(dtype, device):
    call = CALL | {"lamb": torch.full((2, 8), 2.0**-24, dtype=dtype)}
    with hw.runtime.override(check=True):
        assert not hw.mesa(**{name: x.to(device) for name, x in call.items()})[0].any()


@pytest.mark.paths("cuda-auto")
def test_lamb_left_on_the_cpu(device):
    with pytest.raises(ValueError, match=r"mesa: lamb is on cpu; expected cuda:\d, like q"):
        hw.mesa(**{name: x.to(device) for name, x in CALL.items()} | {"lamb": CALL["lamb"]})


def test_an_unknown_option():
    with pytest.raises(TypeError, match=r"mesa\(\).*'max_CG_iteration'"):
        hw.mesa(**CALL, max_CG_iteration=30)


def test_there_is_no_second_derivative(device):
    inputs = [place(x, device, True) for x in CALL.values()]
    (gradient,) = torch.autograd.grad(hw.mesa(*inputs)[0].sum(), inputs[-1], create_graph=True)
    with pytest.raises(NotImplementedError, match="mesa: double backward is not supported"):
        gradient.sum().backward()
