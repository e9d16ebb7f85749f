"""Every index tensor of every op, filled with the worst values that it can hold.

On a GPU nothing checks them by default, so results are wrong, but no kernel may leave its memory. Guard bands
show a stray write. A stray read shows only under compute-sanitizer's memcheck.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import torch
from harness import every_op, pools
from harness.accuracy import assert_same_bits
from harness.attention import cases as attention
from harness.cases import BF16, FUSED
from harness.every_op import KERNELS
from harness.gates import gate_inputs
from harness.layouts import whole_buffer
from harness.paths import CUDA_PATHS, DEFAULT_PATHS

import headwater as hw
from headwater import _native


class Subject(NamedTuple):
    run: object  # returns the results by name
    indices: dict  # by the name that an error gives each


def of_case(case, device, place):
    call = every_op.make_call(case).to(device)
    call = call.map(place, call.tensors)
    indices = {name: x for name, x in call.tensors.items() if not x.is_floating_point()}
    indices.pop("dropout_state", None)
    return Subject(call.run, indices)


def of_pool(case, device, place):
    pooled = pools.Pooled(case, pools.with_stops(case), device, place)
    names = {"read": "read_slots", "write": "write_slots", "slots": "checkpoints.slots"}
    indices = {names.get(name, name): x for name, x in pooled.indices.items()}
    return Subject(lambda: {"o": pooled.run()}, indices | {"cu_seqlens": pooled.unpooled["cu_seqlens"]})


def of_cumsum(reverse, device, place):
    inputs = {name: place(x) for name, x in gate_inputs((1, 150, 2, 64), BF16, device).items()}
    indices = {"cu_seqlens": torch.tensor([0, 37, 50, 150], device=device)}
    return Subject(lambda: {"o": hw.kda_gate_cumsum(**inputs, **indices, reverse=reverse)}, indices)


PACKED = {"tokens": 150, "heads": 1, "offsets": (0, 20, 20, 90, 150), **FUSED}
WIDE = {"offsets_dtype": torch.int64}
USED = attention.Case(
    queries=(70, 0, 131), keys=(140, 9, 200), used=(70, 0, 100), used_k=(140, 9, 7), heads=1, group=2
)
STEP = attention.decoding(
    300, 0, 45, heads=1, group=4, rotary=32, rows=True, starts=(3, 0, 0), used=(1, 0, 1)
)
PREFILL = replace(STEP, batch=1, queries=(70, 0, 33), used=(70, 0, 20), causal=True)
CASES = (
    *every_op.recurrences(KERNELS, **PACKED),
    *every_op.recurrences(KERNELS, **PACKED, **WIDE, reverse=True, recompute=True),
    *every_op.recurrences(KERNELS, **PACKED | {"tokens": 4, "offsets": (0, 1, 1, 3, 4), "backward": False}),
    replace(USED, causal=True, dropout=0.1, probabilities=True),
    replace(USED, deterministic=True, splits=2, window=(30, 30), index_dtype=torch.int64),
    # On Hopper, the light kernel takes this one in bundles, and pairs of blocks take the next.
    replace(USED, heads=700, group=1, dims=(8, 8), causal=True, backward=False),
    replace(USED, keys=(3000, 9, 3200), group=128, dims=(128, 8), window=(2048, 0), splits=1, backward=False),
    attention.Case(queries=(1, 0, 3), keys=(300, 9, 0), heads=1, group=2, backward=False),
    *(replace(case, page_size=size) for case in (STEP, PREFILL) for size in (None, 16)),
    replace(STEP, page_size=3, splits=3, index_dtype=torch.int64),
    replace(PREFILL, page_size=16, starts=None, index_dtype=torch.int64),
)
POOLED = pools.as_ops(pools.SHORT, pools.PACKED | WIDE, ops=("kda", "dplr", "mesa"))
SUBJECTS = {
    **{every_op.name_of(case): partial(of_case, case) for case in CASES},
    **{f"pool-{case}": partial(of_pool, case) for case in POOLED},
    "cumsum": partial(of_cumsum, False),
    "cumsum-reverse": partial(of_cumsum, True),
}
each_subject = pytest.mark.parametrize("build", SUBJECTS.values(), ids=SUBJECTS)


def bad_values(good):
    limits = torch.iinfo(good.dtype)
    odd = (torch.arange(good.numel(), device=good.device) % 2 == 1).view(good.shape)
    return {
        "least": torch.full_like(good, limits.min),
        "greatest": torch.full_like(good, limits.max),
        "zigzag": torch.full_like(good, limits.min).masked_fill(odd, limits.max),
        "falling": good.flip(-1),
        "negative": -1 - good,
        "a little over": good + 1,
        "far over": 3 * good + 70,
    }


def run_with_bad_values(subject):
    for name, indices in subject.indices.items():
        good = indices.clone()
        for kind, bad in bad_values(good).items():
            print(f"{name}: {kind}")  # The last line names the cause of a crash.
            indices.copy_(bad)
            subject.run()
            torch.cuda.synchronize()
        indices.copy_(good)


class Guards:
    """Puts bands of a known byte on both sides of the inputs, and of everything that the ops allocate."""

    BYTES, BYTE = 1 << 15, 0xA5

    def __init__(self, monkeypatch):
        self._bands = []
        new_empty = torch.Tensor.new_empty
        monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: self.place(new_empty(*a, **k)))
        empty_like = _native.empty_like
        monkeypatch.setattr(_native, "empty_like", lambda *a, **k: self.place(empty_like(*a, **k)))
        monkeypatch.setattr(_native, "run", self.run_with_a_workspace)

    @staticmethod
    def run_with_a_workspace(call, args):
        """The one that the library borrows by itself would have no bands."""
        if size := call(*args[:-1], _native.allocate(args[0], 0)):
            assert call(*args[:-1], _native.allocate(args[0], size)) == 0

    def place(self, tensor):
        buffer = tensor.new_full((tensor.nbytes + 2 * self.BYTES,), self.BYTE, dtype=torch.uint8)
        self._bands += [buffer[: self.BYTES], buffer[-self.BYTES :]]
        offset = self.BYTES // tensor.itemsize
        return tensor.new_zeros(0).set_(buffer.untyped_storage(), offset, tensor.shape).copy_(tensor)

    def count_changed_bytes(self):
        return (torch.cat(self._bands) != self.BYTE).sum().item()


@pytest.mark.paths("cpu-auto")
@each_subject
def test_the_guards_surround_every_result(build, device, monkeypatch):
    """They hook how the ops allocate. If that changed, the next test would pass whatever was written."""
    guards = Guards(monkeypatch)
    results = build(device, guards.place).run()
    assert guards.count_changed_bytes() == 0
    for count, x in enumerate(results.values(), start=1):
        whole_buffer(x).view(torch.uint8)[-1] += 1
        assert guards.count_changed_bytes() == count


@pytest.mark.paths(*CUDA_PATHS)
@each_subject
def test_no_write_strays_and_the_next_call_is_right(build, device, monkeypatch):
    before = build(device, torch.clone).run()["o"]
    guards = Guards(monkeypatch)
    run_with_bad_values(build(device, guards.place))
    assert guards.count_changed_bytes() == 0
    assert_same_bits({"o": build(device, torch.clone).run()["o"]}, {"o": before})


@pytest.mark.sanitize
@pytest.mark.bad_metadata
@pytest.mark.paths(*CUDA_PATHS)
@each_subject
def test_no_access_faults(build, device):
    """Without guard bands, so that memcheck sees the first byte past a tensor."""
    run_with_bad_values(build(device, torch.clone))


@pytest.mark.paths(*DEFAULT_PATHS)
@each_subject
def test_the_checking_mode_names_the_tensor(build, device):
    subject = build(device, torch.clone)
    for name, indices in subject.indices.items():
        good = indices.clone()
        # A checkpoint may lie past the end of its sequence.
        for kind in ("least", "zigzag") if name == "positions" else ("least", "greatest", "zigzag"):
            indices.copy_(bad_values(good)[kind])
            with hw.runtime.override(check=device == "cuda"), pytest.raises(ValueError, match=rf"\b{name} "):
                subject.run()
        indices.copy_(good)
