"""Runs each test that takes `device` on every path, with freshly allocated memory full of NaN.

pytest -m gpu -n 12 --dist worksteal    the GPU's share          pytest -k cuda-portable    one path
pytest -m "not gpu"                     the CPU's share          pytest -k gated_delta      one op
pytest -m sanitize                      for compute-sanitizer    pytest -m huge             alone on 80 GB
pytest tests/python/test_properties.py --campaign 600    ten minutes of fresh random calls
"""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import headwater as hw

sys.path.append(str(Path(__file__).parents[2]))  # for benchmarks, examples and tools
pytest.register_assert_rewrite("harness")

from harness.attention.calls import AttentionCall  # noqa: E402
from harness.paths import BF16_PATHS, CPU_PATHS, CUDA_PATHS, PATHS  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--campaign", type=float, metavar="SECONDS", help="run the property tests this long, on fresh seeds"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "sanitize: small calls that reach every CUDA kernel variant")
    config.addinivalue_line("markers", "bad_metadata: for memcheck alone, as its results are undefined")
    config.addinivalue_line("markers", "huge: fills a GPU, and runs only if -m names this mark")
    config.addinivalue_line("markers", "paths(*names): run on these paths, instead of on all")
    torch.set_num_threads(1)  # The tensors are small, and xdist's workers fill the cores.


@pytest.hookimpl(trylast=True)  # Paths vary fastest, so that neighbouring tests share an oracle.
def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("paths")
        names = marker.args if marker else (*CPU_PATHS, *CUDA_PATHS)
        if "attention" not in metafunc.definition.nodeid:
            names = [name for name in names if name not in BF16_PATHS]
        if metafunc.module.__name__.startswith("test_attention") and "cuda-portable" in names:
            names = [*names, "cuda-unsplit"]
        marks = {"cpu": (), "cuda": pytest.mark.gpu}
        params = [pytest.param(PATHS[name], id=name, marks=marks[PATHS[name].device]) for name in names]
        metafunc.parametrize("path", params)


def pytest_collection_modifyitems(config, items):
    """Drop the cases for which a path runs the same kernels as another, and huge ones unasked.

    For attention the recurrent path only lacks the decode kernel, and for MesaNet the kernels with 16-bit
    operands. The unsplit path only lacks attention's light kernel.
    """

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        on_every_path = item.get_closest_marker("paths") is None
        never_decodes = getattr(params.get("case"), "never_decodes", False)
        never_fast = getattr(params.get("case"), "never_fast", False)
        if params.get("path") is PATHS["cuda-unsplit"]:
            return getattr(params.get("case"), "never_light", False)
        is_recurrent = params.get("path") is PATHS["cuda-recurrent"]
        return is_recurrent and ((on_every_path and never_decodes) or never_fast)

    def is_dropped(item):
        return repeats(item) or (item.get_closest_marker("huge") and "huge" not in config.option.markexpr)

    config.hook.pytest_deselected(items=list(filter(is_dropped, items)))
    items[:] = [item for item in items if not is_dropped(item)]


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count} tests)", yellow=True)
    reports = (*terminalreporter.stats.get("passed", ()), *terminalreporter.stats.get("failed", ()))
    counts = sum((Counter(dict(report.user_properties).get("campaign")) for report in reports), Counter())
    if counts:
        line = "Campaign: {trials} trials, of which {pooled} passed on pooled draws and {failed} failed"
        terminalreporter.write_line(line.format_map(counts))


@pytest.fixture
def device(path, request, monkeypatch):
    """Force one path for the length of the test, and give its device."""
    if obstacle := path.obstacle():
        pytest.skip(obstacle)
    # In deterministic mode torch.empty fills floats with NaN and bytes with 0xFF, which reads as NaN too.
    # That exposes unwritten results and workspace, but it would hide them from initcheck.
    poison = request.node.get_closest_marker("sanitize") is None
    torch.set_deterministic_debug_mode("warn" if poison else "default")
    monkeypatch.setattr(AttentionCall, "default_splits", path.splits)
    with hw.runtime.override(**path.settings):
        yield path.device
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def invariant(device):
    with hw.runtime.override(batch_invariant=True):
        yield


@pytest.fixture
def set_threads():
    """Give torch.set_num_threads, which also sizes our pool, and undo it afterwards."""
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.fixture
def release_memory():
    """Hand gigabytes back afterwards, since other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()
