"""The ways in which a call can be made to run."""

from dataclasses import dataclass, field

import torch

import headwater as hw


@dataclass(frozen=True)
class Path:
    device: str
    settings: dict = field(default_factory=dict)
    splits: int | None = None  # for the attention calls that set none

    def obstacle(self):
        """Say why this machine cannot run the path, or return None."""
        if self.device == "cuda" and not torch.cuda.is_available():
            return "no GPU"
        if self.device == "cuda" and not hw.runtime.built_with_cuda():
            return "built without CUDA"
        isa = self.settings.get("cpu_isa")
        if isa is not None and isa not in hw.runtime.cpu_isas():
            return f"this processor lacks {isa}"
        return None


_ISAS = ("baseline", "avx2", "avx512", "avx512_bf16", "amx")
PATHS = {
    "cpu-auto": Path("cpu"),
    **{f"cpu-{isa}": Path("cpu", {"cpu_isa": isa}) for isa in _ISAS},
    **{f"cuda-{name}": Path("cuda", {"cuda_path": name}) for name in ("auto", "portable", "recurrent")},
    # Hopper's light kernel takes most small calls, but none with a bound on the splits.
    "cuda-unsplit": Path("cuda", {"cuda_path": "auto"}, splits=1),
}

CPU_PATHS = tuple(f"cpu-{isa}" for isa in _ISAS)
BF16_PATHS = ("cpu-avx512_bf16", "cpu-amx")  # but for attention in bf16, these run the kernels of cpu-avx512
CUDA_PATHS = ("cuda-auto", "cuda-portable", "cuda-recurrent")
DEFAULT_PATHS = ("cpu-auto", "cuda-auto")  # what a user gets on each device
GATE_PATHS = (*CPU_PATHS, "cuda-auto")  # the gate and the merge have one CUDA path
