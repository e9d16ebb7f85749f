"""One call of an op as data, so that it can be moved, laid out anew and given to any implementation."""

from dataclasses import dataclass, replace

import torch

import headwater as hw
from headwater import reference

SEQUENCE_INPUTS = ("q", "k", "v", "g", "beta")
# Each op's positional arguments. RWKV-7's r and w go by DPLR's names, and so do its key and rate.
ARGUMENTS = {
    "kda": SEQUENCE_INPUTS,
    "gated_delta": SEQUENCE_INPUTS,
    "dplr": ("q", "k", "v", "a", "b", "g"),
    "rwkv7": ("q", "g", "k", "v", "a", "b"),
    "mesa": (*SEQUENCE_INPUTS, "lamb"),
}


@dataclass(frozen=True)
class Call:
    """Tensors by name, and the options that are not tensors.

    The names are those of the arguments, and A_log and dt_bias for the gate's. `grad_o` and `grad_state`
    are what the backward pass starts from; with neither, the call is forward only.
    """

    tensors: dict
    options: dict
    op: str = "kda"

    def __getitem__(self, name):
        return self.tensors[name]

    @property
    def inputs(self):
        """The names of the positional arguments."""
        return ARGUMENTS[self.op]

    @property
    def per_token(self):
        """The names of the tensors that have a time axis."""
        return [name for name in (*self.inputs, "grad_o") if name in self.tensors and name != "lamb"]

    @property
    def seeds(self):
        """What the backward pass starts from, by the name of its output."""
        return {name.removeprefix("grad_"): x for name, x in self.tensors.items() if name.startswith("grad_")}

    @property
    def batched(self):
        """The names of the tensors that have a batch axis."""
        return [*self.per_token, *(name for name in self.tensors if name.endswith("state"))]

    @property
    def definition(self):
        return getattr(reference, self.op)

    def with_tensors(self, **tensors):
        """Replace tensors; None removes one."""
        merged = self.tensors | tensors
        return replace(self, tensors={name: x for name, x in merged.items() if x is not None})

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def map(self, function, names=None):
        """Apply a function to the tensors with these names, by default all the floating-point ones."""
        if names is None:
            names = [name for name, x in self.tensors.items() if x.is_floating_point()]
        return self.with_tensors(**{name: function(self[name]) for name in names if name in self.tensors})

    def to(self, device):
        return self.map(lambda x: x.to(device, copy=True), self.tensors)

    def forward_only(self):
        return self.with_tensors(**{f"grad_{name}": None for name in self.seeds})

    def keywords(self):
        """Return the keyword arguments, with the tensors among them."""
        options = dict(self.options)
        if "lower_bound" in options:  # Present, even as None, it asks for the fused gate.
            lower_bound = options.pop("lower_bound")
            options["gate"] = hw.Gate(self.tensors.get("A_log"), self.tensors.get("dt_bias"), lower_bound)
        return options | {name: self.tensors.get(name) for name in ("initial_state", "cu_seqlens")}

    def forward(self, function=None):
        """Return the outputs by name, from Headwater's op or another function with its signature."""
        function = function or getattr(hw, self.op)
        o, state = function(*(self[name] for name in self.inputs), **self.keywords())
        return {"o": o} if state is None else {"o": o, "state": state}

    def run(self, function=None):
        """Return the outputs and every input's gradient by name."""
        seeds = self.seeds
        if not seeds:
            return self.forward(function)
        inputs = self.forward_only().map(lambda x: x.detach().requires_grad_())
        leaves = {name: x for name, x in inputs.tensors.items() if x.requires_grad}
        outputs = inputs.forward(function)
        by_definition = function is self.definition
        if by_definition:  # Its state is a constant if there are no tokens and no initial state.
            seeds = {name: seed for name, seed in seeds.items() if outputs[name].requires_grad}
        gradients = torch.autograd.grad(
            [outputs[name] for name in seeds],
            list(leaves.values()),
            [seed.to(outputs[name].dtype) for name, seed in seeds.items()],
            materialize_grads=by_definition,  # Ours must give zeros by itself.
        )
        results = {name: x.detach() for name, x in outputs.items()}
        return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}

    def exact(self):
        """Return the float64 definition's results on the same rounded inputs."""
        return self.to("cpu").map(torch.Tensor.double).run(self.definition)
