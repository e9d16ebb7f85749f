"""A wrong call raises an error that names the op, the argument, what came and what is wanted."""

import math

import pytest
import torch
from harness.paths import DEFAULT_PATHS
from torch import zeros

import headwater as hw

pytestmark = pytest.mark.paths(*DEFAULT_PATHS)

ANY_FLOAT = "float32, float16 or bfloat16"
ANY_DTYPE = f"{ANY_FLOAT} for values, and int32 or int64 for offsets"

# B = 1, T = 5, H = 2, HV = 4, K = 8 and V = 6.
KDA = {
    "q": zeros(1, 5, 2, 8),
    "k": zeros(1, 5, 2, 8),
    "v": zeros(1, 5, 4, 6),
    "g": zeros(1, 5, 4, 8),
    "beta": zeros(1, 5, 4),
}
GATE = {"raw": zeros(1, 5, 4, 8)}


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def wrong(error, message, **changes):
    return pytest.param(changes, error, message, id=message.partition(";")[0])


def wrong_shape(name, shape, wanted, **others):
    return wrong(ValueError, f"{name} has shape {shape}; expected {wanted}", **{name: zeros(shape)}, **others)


def wrong_gate(error, message, **fields):
    return wrong(error, message, gate=hw.Gate(**fields))


# fmt: off
KDA_ERRORS = [
    wrong_shape("q", [5, 2, 8], "[B, T, H, K]"),
    wrong_shape("q", [1, 5, 0, 8], "H from 1 to 1048576"),
    wrong_shape("q", [1, 5, 2, 257], "a head size K from 1 to 256"),
    wrong_shape("k", [1, 5, 2, 7], "[B, T, H, K] = [1, 5, 2, 8]"),
    wrong_shape("v", [5, 4, 6], "[B, T, HV, V] = [1, 5, *, *]"),
    wrong_shape("v", [1, 4, 5, 6], "[B, T, HV, V] = [1, 5, *, *]"),
    wrong_shape("v", [1, 5, 3, 6], "HV to be a multiple of q's 2 heads"),
    wrong_shape("v", [1, 5, 4, 257], "a head size V from 1 to 256"),
    wrong_shape("g", [1, 5, 2, 8], "[B, T, HV, K] = [1, 5, 4, 8]"),
    wrong_shape("beta", [1, 5], "[B, T, HV] = [1, 5, 4]"),
    wrong_shape("beta", [1, 5, 4, 1], "[B, T, HV, V] = [1, 5, 4, 6]"),
    wrong_shape("initial_state", [1, 4, 6, 8], "[N, HV, K, V] = [1, 4, 8, 6]"),
    wrong_shape("initial_state", [1, 4, 8, 6], "[N, HV, V, K] = [1, 4, 6, 8]", state_layout="vk"),
    wrong_shape("initial_state", [1, 4, 8, 6], "[N, HV, K, V] = [2, 4, 8, 6]", cu_seqlens=offsets(0, 2, 5)),
    wrong(ValueError, "cu_seqlens has shape [1, 2]; expected [N + 1]", cu_seqlens=offsets(0, 5)[None]),
    wrong(ValueError, "cu_seqlens has shape [0]; expected at least one offset", cu_seqlens=offsets()),
    wrong(ValueError, "q has shape [2, 5, 2, 8]; expected a batch of 1 with cu_seqlens",
          cu_seqlens=offsets(0, 5), **{name: torch.cat([x, x]) for name, x in KDA.items()}),
    wrong(ValueError,
          "cu_seqlens has 2 at index 2; expected 3 to 5, since offsets never fall and never pass T",
          cu_seqlens=offsets(0, 3, 2)),
    wrong(TypeError, f"q has dtype float64; expected {ANY_DTYPE}", q=KDA["q"].double()),
    wrong(TypeError, "k has dtype bfloat16; expected float32, like q", k=KDA["k"].bfloat16()),
    wrong(TypeError, f"g has dtype int32; expected {ANY_FLOAT}", g=KDA["g"].int()),
    wrong(TypeError, f"beta has dtype bool; expected {ANY_DTYPE}", beta=KDA["beta"].bool()),
    wrong(TypeError, "initial_state has dtype float16; expected float32",
          initial_state=zeros(1, 4, 8, 6).half()),
    wrong(TypeError, "cu_seqlens has dtype float32; expected int32 or int64", cu_seqlens=zeros(2)),
    *(wrong(TypeError, f"{name} is None; expected a tensor", **{name: None}) for name in KDA),
    wrong(TypeError, "cu_seqlens has type list; expected a tensor", cu_seqlens=[0, 5]),
    wrong(TypeError, "scale has type str; expected a float", scale="1"),
    wrong(TypeError, "scale has type Tensor; expected a float", scale=zeros(())),
    wrong(TypeError, "qk_l2norm is None; expected a bool", qk_l2norm=None),
    wrong(TypeError, "gate has type bool; expected a headwater.Gate or None", gate=True),
    wrong(ValueError, "scale is inf; expected a finite number", scale=math.inf),
    wrong(ValueError, "state_layout is 'KV'; expected 'kv' or 'vk'", state_layout="KV"),
    wrong(ValueError, "beta_activation is True; expected None, 'sigmoid' or 'double_sigmoid'",
          beta_activation=True),
    wrong_gate(ValueError, "A_log has shape [2]; expected [heads] = [4]", A_log=zeros(2)),
    wrong_gate(ValueError, "dt_bias has shape [4]; expected [heads * K] = [32]", dt_bias=zeros(4)),
    wrong_gate(ValueError, "lower_bound is 0; expected a negative, finite number", lower_bound=0.0),
]

GATE_ERRORS = [
    wrong_shape("A_log", [4, 1], "[heads] = [4]"),
    wrong_shape("dt_bias", [8, 4], "[heads, K] = [4, 8]"),
    wrong(TypeError, "raw has type list; expected a tensor", raw=[1.0]),
    wrong(TypeError, f"raw has dtype int64; expected {ANY_FLOAT}", raw=GATE["raw"].long()),
    wrong(TypeError, "A_log has type float; expected a tensor", A_log=1.0),
    wrong(TypeError, f"out_dtype is torch.float64; expected {ANY_FLOAT}", out_dtype=torch.float64),
    wrong(ValueError, "lower_bound is -inf; expected a negative, finite number", lower_bound=-math.inf),
    wrong(ValueError, "lower_bound is nan; expected a negative, finite number", lower_bound=math.nan),
]

CUMSUM_ERRORS = [
    wrong_shape("raw", [5, 4, 8], "[B, T, H, K]"),
    wrong(ValueError, "chunk_size is 48; expected a power of two", chunk_size=48),
    wrong(ValueError, "chunk_size is 0; expected a power of two", chunk_size=0),
    wrong(TypeError, "chunk_size has type float; expected an int", chunk_size=64.0),
    wrong(TypeError, "scale is None; expected a float", scale=None),
]
# fmt: on


def place(value, device, training):
    if isinstance(value, hw.Gate):
        return hw.Gate(*(place(field, device, training) for field in vars(value).values()))
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, copy=True).requires_grad_(training and value.is_floating_point())


def refusal(op, arguments, error, device, training=False):
    """The message of the error that the call must raise."""
    placed = {name: place(value, device, training) for name, value in arguments.items()}
    with hw.runtime.override(check=True), pytest.raises(error) as caught:
        op(**placed)
    return str(caught.value)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("changes", "error", "message"), KDA_ERRORS)
def test_kda(changes, error, message, training, device):
    assert refusal(hw.kda, KDA | changes, error, device, training) == f"kda: {message}"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [*GATE_ERRORS, wrong_shape("raw", [8], "[..., H, K], with up to two leading axes")],
)
def test_gate(changes, error, message, device):
    assert refusal(hw.kda_gate, GATE | changes, error, device) == f"kda_gate: {message}"


@pytest.mark.parametrize(("changes", "error", "message"), GATE_ERRORS + CUMSUM_ERRORS)
def test_gate_cumsum(changes, error, message, device):
    assert refusal(hw.kda_gate_cumsum, GATE | changes, error, device) == f"kda_gate_cumsum: {message}"


@pytest.mark.paths("cuda-auto")
@pytest.mark.parametrize("stray", [{"g": KDA["g"]}, {"cu_seqlens": offsets(0, 5)}], ids=["g", "cu_seqlens"])
def test_a_tensor_left_on_the_cpu(stray, device):
    with pytest.raises(ValueError, match=rf"kda: {next(iter(stray))} is on cpu; expected cuda:\d, like q"):
        hw.kda(**{name: x.to(device) for name, x in KDA.items()} | stray)


def test_an_unknown_option():
    with pytest.raises(TypeError, match=r"kda\(\).*'chunk_size'"):
        hw.kda(**KDA, chunk_size=64)


def test_beta_per_channel_has_no_gradient(device):
    arguments = {name: place(x, device, True) for name, x in (KDA | {"beta": zeros(1, 5, 4, 6)}).items()}
    o, _ = hw.kda(**arguments)
    with pytest.raises(ValueError, match=r"kda: beta has shape \[1, 5, 4, 6\]; .* in the backward pass"):
        o.sum().backward()


def test_the_cumulative_sum_has_no_gradient(device):
    sums = hw.kda_gate_cumsum(place(GATE["raw"], device, True))
    with pytest.raises(NotImplementedError, match="kda_gate_cumsum: it has no gradient"):
        sums.sum().backward()


@pytest.mark.parametrize("op", ["kda", "kda_gate"])
def test_there_is_no_second_derivative(op, device):
    arguments = {name: place(x, device, True) for name, x in KDA.items()}
    out = hw.kda(**arguments)[0] if op == "kda" else hw.kda_gate(arguments["g"])
    (gradient,) = torch.autograd.grad(out.sum(), arguments["g"], create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{op}: double backward is not supported"):
        gradient.sum().backward()


def test_a_refused_override_changes_nothing():
    before = hw.runtime.settings()
    message = "runtime.override: cpu_isa is 'neon'; expected 'auto', 'baseline', 'avx2' or 'avx512'"
    with pytest.raises(ValueError, match=message), hw.runtime.override(cuda_path="portable", cpu_isa="neon"):
        pass
    assert hw.runtime.settings() == before
