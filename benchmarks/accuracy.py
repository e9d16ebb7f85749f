"""Relative L2 error against the float64 definition on the same rounded inputs."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from .contenders import DEFINITION, HEADWATER, Contender
from .inputs import Inputs, draw
from .report import Column, Report
from .workloads import Workload

_RESULTS = ("o", "state", "dq", "dk", "dv", "dg", "dbeta", "dA_log", "ddt_bias")
COLUMNS = tuple(Column(name, name, "{:.2g}") for name in _RESULTS)

# A gradient whose true norm is below this share of dv's is judged against that share.
_GRADIENT_FLOOR = 0.01


def run(workload: Workload, peers: Sequence[Contender], report: Report) -> None:
    inputs = draw(replace(workload, train=True))
    exact = _results(DEFINITION, workload, inputs.double())
    floor = _GRADIENT_FLOOR * exact["dv"].norm().item()
    for contender in (HEADWATER, *peers):
        with report.attempt(workload, contender):
            errors = {
                name: _error(result, exact[name], floor if name.startswith("d") else 0.0)
                for name, result in _results(contender, workload, inputs).items()
            }
            if errors:
                report.add(workload, contender, errors)


def _results(contender: Contender, workload: Workload, inputs: Inputs) -> dict[str, Tensor]:
    """The outputs of an inference call and the gradients of a training call, where it has them."""
    results: dict[str, Tensor | None] = {}
    for train in (False, True):
        if call := contender.prepare(replace(workload, train=train), inputs):
            results |= call()
    return {name: result.detach() for name, result in results.items() if result is not None}


def _error(actual: Tensor, exact: Tensor, floor: float) -> float:
    return float((actual.double() - exact).norm() / exact.norm().clamp(min=floor))
