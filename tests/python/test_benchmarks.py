"""The benchmark command, on workloads small enough for a test. No test judges a time."""

import json
from dataclasses import replace

import pytest
import torch
from benchmarks import __main__ as command
from benchmarks.contenders import DEFINITION, HEADWATER, Contender
from benchmarks.inputs import draw
from benchmarks.workloads import ACCURACY, SPEED
from harness.accuracy import PARALLEL_KEYS
from harness.paths import DEFAULT_PATHS

from headwater import reference

BY_NAME = {workload.name: workload for workload in SPEED}


def shrunk(workload, device="cpu"):
    lengths = tuple(1 + length // 120 for length in workload.lengths)
    return replace(workload, batch=min(workload.batch, 2), lengths=lengths, heads=2, dim=32, device=device)


@pytest.fixture
def run(monkeypatch, tmp_path, set_threads):
    """Run the command on these workloads and peers, and return the rows of its JSON."""

    def run(workloads, *arguments, peers=()):
        for name, value in {"SPEED": workloads, "ACCURACY": workloads, "PEERS": peers}.items():
            monkeypatch.setattr(command, name, value)
        command.main([*arguments, "--json", str(tmp_path / "rows.json")])
        return json.loads((tmp_path / "rows.json").read_text())["rows"]

    return run


@pytest.mark.paths(*DEFAULT_PATHS)
def test_every_workload_runs(run, device):
    rows = run([shrunk(workload, device) for workload in SPEED], "--no-extremes")
    assert [row["workload"] for row in rows] == list(BY_NAME)
    for row in rows:
        output_mib = torch.Size(row["shape"]).numel() * 2 / 2**20
        assert row["peak_mib"] >= output_mib
        assert (row["floor_ratio"] is None) == (device == "cpu")


def test_peers_are_compared_and_may_fail_or_decline(run, capsys):
    def broken(workload, inputs):
        raise ImportError("no such kernel")

    peers = [
        Contender("twin", "headwater", HEADWATER.forward),
        Contender("broken", "headwater", broken),
        Contender("declining", "headwater", lambda workload, inputs: None),
        Contender("absent", "no_such_module", broken),
    ]
    rows = run([shrunk(workload) for workload in SPEED], "cpu-*-train", peers=peers)
    failed, ours, no_decay, steep, parallel, twin = rows
    assert failed["error"] == "ImportError: no such kernel"
    assert ours["peer_ratio"] == twin["ms"] / ours["ms"]
    assert [row["values"] for row in (no_decay, steep, parallel)] == ["no-decay", "decay-20", "parallel-keys"]
    assert steep["row_ratio"] == steep["ms"] / ours["ms"]
    assert "no such kernel" in capsys.readouterr().out


def test_no_peers(run):
    rows = run([shrunk(BY_NAME["gate-fwd"])], "--no-peers", peers=[DEFINITION])
    assert [(row["library"], row["peer_ratio"]) for row in rows] == [("headwater", None)]


def test_an_unknown_workload_is_refused():
    with pytest.raises(SystemExit, match=r"no workload matches 'kda'; there are kda-prefill, "):
        command.main(["kda"])


def test_accuracy_reports_every_result(run):
    rows = run([replace(shrunk(workload), lengths=(70,)) for workload in ACCURACY], "--accuracy")
    assert len(rows) == len(ACCURACY)
    for row in rows:
        assert all(0 < row[name] < PARALLEL_KEYS.output for name in ("o", "state"))
        assert all(0 < row[name] < PARALLEL_KEYS.gradient for name in ("dq", "dk", "dv", "dg", "dbeta"))
        assert {"dA_log", "ddt_bias"} <= row.keys()


@pytest.mark.parametrize("name", ["kda-bounded-fwd", "kda-free-fwd"])
def test_extremes_have_the_decays_that_they_claim(name):
    for workload, decay in zip(shrunk(BY_NAME[name]).extremes()[:2], (0, -20), strict=True):
        x = draw(workload)
        assert (reference.kda_gate(x.g, x.A_log, x.dt_bias, lower_bound=x.lower_bound) == decay).all()


@pytest.mark.parametrize(
    ("name", "ms"),
    {
        "kda-prefill": 0.336,
        "kda-varlen": 0.336,
        "kda-free-train": 0.627,
        "gate-fwd": 0.134,
        "gate-train": 0.313,
        "decode-kda": 0.179,
    }.items(),
)
def test_floors(name, ms):
    assert BY_NAME[name].floor_ms == pytest.approx(ms, abs=0.001)
