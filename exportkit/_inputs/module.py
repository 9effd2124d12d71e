"""`checked_module`: a program as an `nn.Module` that refuses bad calls."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportkit._errors import GraphError
from exportkit._inputs.contract import InputContract
from exportkit._inputs.from_program import read_program
from exportkit._inputs.runner import Runner
from exportkit._inputs.spec import Constant, Spec, input_paths, leaves
from exportkit._inputs.text import describe
from exportkit._program.state import named_state
from exportkit._torch.module_slots import holder_of


def checked_module(program: ExportedProgram, contract: InputContract | None = None) -> nn.Module:
    """A module that binds a call, checks it against the contract, and runs the program.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(8, 2), (torch.randn(4, 8),))
        >>> module = ek.checked_module(program)
        >>> module(input=torch.randn(8, 4).T).shape
        torch.Size([4, 2])
        >>> module(torch.randn(4, 8).double())
        Traceback (most recent call last):
        exportkit.InputError: 1 problem with the inputs
        <BLANKLINE>
          input: expected f32[4, 8], got f64[4, 8]
            dtype is float64, but the program was exported with float32

    It takes any spelling that `InputContract.bind` does, and any strides. `state_dict()` has the
    model's keys and gradients flow. Weights are shared with the program, except those that the
    graph mutates: the module has its own copy of these, so calling it never changes the program.

    Args:
        program: The program to run. Later edits of its graph do not reach the module.
        contract: By default, `InputContract.from_program(program)`.

    Raises:
        GraphError: The contract is that of a program with other inputs.
    """
    if contract is None:
        contract = InputContract.from_program(program)
    elif isinstance(contract, InputContract):
        _require_same_inputs(contract._spec, read_program(program))
    else:
        raise TypeError(
            f"expected an InputContract, got {type(contract).__name__}; "
            "read a stored one with InputContract.from_file"
        )
    return CheckedModule(program, contract)


@dataclass(frozen=True)
class _Parts:
    """Not a tuple: exporting a module leaves it with copies of the containers that it holds."""

    contract: InputContract
    runner: Runner
    state: list[tuple[dict[str, Any], str]]


class CheckedModule(nn.Module):
    def __init__(self, program: ExportedProgram, contract: InputContract) -> None:
        super().__init__()
        paths = input_paths(contract._spec.arguments)
        runner = Runner(program, paths)
        holders = _add_state(self, program)
        # One attribute, so that it is unlikely to take the name of one of the model's own.
        self._exportkit = _Parts(contract, runner, [holders[name] for name in runner.state_names])

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        parts = self._exportkit
        inputs = parts.contract._accept(args, kwargs)
        if inputs is None:
            inputs = parts.contract._checker.flatten(args, kwargs)
        given = [holder[key] for holder, key in parts.state]
        given += inputs
        return parts.runner.run(given)

    def extra_repr(self) -> str:
        return str(self._exportkit.contract)


def _add_state(root: nn.Module, program: ExportedProgram) -> dict[str, tuple[dict[str, Any], str]]:
    """Register each weight under its qualified name, and say where it can be read."""
    state = named_state(program)
    values = {**program.state_dict, **{name: entry.value for name, entry in state.items()}}
    # They are copied together, so that ties and views among them are kept.
    values |= copy.deepcopy({name: entry.value for name, entry in state.items() if entry.mutated})
    specs = program.graph_signature.input_specs
    parameters = {spec.target for spec in specs if spec.kind is InputKind.PARAMETER}
    holders = {}
    for name, value in values.items():
        *path, key = name.split(".")
        owner = _submodule(root, path)
        if name in parameters or (name not in state and isinstance(value, nn.Parameter)):
            owner.register_parameter(key, value)
        elif isinstance(value, torch.Tensor):
            owner.register_buffer(key, value, persistent=name in program.state_dict)
        else:
            setattr(owner, key, value)
        holders[name] = holder_of(owner, key), key
    return holders


def _submodule(module: nn.Module, path: list[str]) -> nn.Module:
    for name in path:
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module


def _require_same_inputs(given: Spec, own: Spec) -> None:
    """A contract may be narrower or wider than the program's, but it must feed the same graph."""
    given_inputs, own_inputs = _outline(given), _outline(own)
    if given_inputs != own_inputs:
        padded = zip([*given_inputs, "nothing"], [*own_inputs, "nothing"], strict=False)
        theirs, ours = next(pair for pair in padded if pair[0] != pair[1])
        raise GraphError(
            f"the contract is not for this program: it has {theirs} where the program has {ours}; "
            "make one with InputContract.from_program(program)"
        )


def _outline(spec: Spec) -> list[str]:
    return [
        f"{path}={describe(leaf)}" if isinstance(leaf, Constant) else path
        for path, leaf in leaves(spec.arguments)
    ]
