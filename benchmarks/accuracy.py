"""Relative L2 error against the float64 definition on the same rounded inputs."""

from collections.abc import Sequence
from dataclasses import replace

from .contenders import DEFINITION, HEADWATER, Contender
from .inputs import Inputs, Tensors, draw
from .report import Column, Report
from .workloads import Workload

_GRADIENTS = ("dq", "dk", "dv", "dg", "dbeta", "dlamb", "da", "db", "dA_log", "ddt_bias")
COLUMNS = tuple(Column(name, name, "{:.2g}") for name in ("o", "state", "key_key", *_GRADIENTS))

# A gradient whose true norm is below this share of dv's is judged against that share.
_GRADIENT_FLOOR = 0.01


def run(workload: Workload, peers: Sequence[Contender], report: Report) -> None:
    passes = (replace(workload, train=False), replace(workload, train=True))
    inputs = draw(passes[1])
    usual = _exact(passes, inputs)
    for contender in (HEADWATER, *peers):
        own = contender.own_form(workload, inputs)
        results: Tensors = {}
        with report.attempt(workload, contender):
            for each in passes:  # A peer whose backward pass fails still has its outputs judged.
                results |= _results(contender, each, own)
        if results:
            report.add(workload, contender, _errors(results, usual if own is inputs else _exact(passes, own)))


def _results(contender: Contender, workload: Workload, inputs: Inputs) -> Tensors:
    """The outputs of an inference call or the gradients of a training call, if the contender has one."""
    call = contender.prepare(workload, inputs)
    return {name: x for name, x in call().items() if x is not None} if call else {}


def _exact(passes: Sequence[Workload], inputs: Inputs) -> Tensors:
    return {name: x for each in passes for name, x in _results(DEFINITION, each, inputs.double()).items()}


def _errors(results: Tensors, exact: Tensors) -> dict[str, float]:
    floor = _GRADIENT_FLOOR * exact["dv"].norm().item()

    def error(name: str) -> float:
        size = exact[name].norm().clamp(min=floor if name.startswith("d") else 0.0)
        return float((results[name].double() - exact[name]).norm() / size)

    return {name: error(name) for name in results}
