"""Other ways to run a call: under a dispatch mode, compiled, in a CUDA graph, and on a busy GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.accuracy import bits


class Recorder(TorchDispatchMode):
    """Keeps each call of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "headwater":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    def argument(self, name):
        """Of the last call."""
        op, args = self.calls[-1]
        return args[[argument.name for argument in op._schema.arguments].index(name)]

    def check_ops(self):
        """Hold each op's schema and fake results to what it really did."""
        for op, args in self.calls:
            detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
            torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def capture(call):
    """Record a call, which fails if it synchronises. Return the graph and the tensors that it writes."""
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call.run()


def count_different_runs(call, runs):
    """Repeat a call while another stream keeps the GPU busy, and count the runs whose bits differ."""

    def all_bits():
        return torch.cat([bits(x).flatten().view(torch.int16) for x in call.run().values()])

    first = all_bits()
    differences = torch.zeros((), dtype=torch.int64, device=first.device)
    side, ballast = torch.cuda.Stream(), torch.ones(1 << 24, device=first.device)
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(runs):
        with torch.cuda.stream(side):
            ballast.neg_()
        differences += (all_bits() != first).any()
    torch.cuda.synchronize()
    return differences.item()


def run_on_a_late_stream(source):
    """Run a call on a side stream, where its inputs arrive late."""
    late = source.map(torch.zeros_like)
    late.run()  # Loading a kernel for the first time may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # Work on any other stream would overtake the copies.
        for name, tensor in late.tensors.items():
            tensor.copy_(source[name])
        results = late.run()
    torch.cuda.synchronize()
    return results
