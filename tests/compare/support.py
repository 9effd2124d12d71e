"""Back ends that round, and that get chosen ops wrong."""

import operator

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def shifted(tensor):
    """A fault that shows in every element, and that later ops seldom hide."""
    return tensor * 1.5 + 0.75


def to_bfloat16(tensor):
    return tensor.bfloat16().to(tensor.dtype)


def noisy(size):
    generator = torch.Generator().manual_seed(0)
    return lambda x: (x * (1 + size * torch.randn(x.shape, generator=generator))).to(x.dtype)


def is_view(node):
    results = getattr(getattr(node.target, "_schema", None), "returns", ())
    aliases = [result.alias_info for result in results if result.alias_info]
    maybe = (operator.getitem, aten.dropout.default)
    return node.target in maybe or any(not alias.is_write for alias in aliases)


class Faulty(fx.Interpreter):
    def __init__(self, module, wrong, fault, rounding):
        super().__init__(module)
        self.wrong, self.fault, self.rounding = wrong, fault, rounding

    def run_node(self, node):
        value = super().run_node(node)
        if node.op != "call_function":
            return value
        changes = [self.fault] * self.wrong(node) + [self.rounding] * (not is_view(node))
        for change in filter(None, changes):
            value = pytree.tree_map_only(torch.Tensor, self.applying(change, node), value)
        return value

    def applying(self, change, node):
        def apply(tensor):
            if not tensor.is_floating_point():
                return tensor
            # In place, as other nodes may read the memory that this op wrote.
            return change(tensor) if is_view(node) else tensor.copy_(change(tensor))

        return apply


def backend(wrong=(), fault=shifted, rounding=None):
    """Runs a program's ops. `wrong` has the names or ops of the nodes whose results are spoilt."""

    def compile_program(program, args):
        module = program.module(check_guards=False)
        runner = Faulty(module, lambda n: n.name in wrong or n.target in wrong, fault, rounding)
        return runner.run

    return compile_program


def on_onnx_runtime(program, args):
    import onnxruntime

    model = torch.onnx.export(program, args, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [port.name for port in session.get_inputs()]
    return lambda *args: session.run(None, {n: x.numpy() for n, x in zip(names, args, strict=True)})


def perceptron(layers=5, width=16, activation=nn.GELU):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, width), activation(), nn.LayerNorm(width))
        for _ in range(layers)
    ]
    return torch.export.export(nn.Sequential(*blocks), (torch.randn(8, width),))
