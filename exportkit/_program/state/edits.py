"""Adding, replacing and removing state, with graph, signature and dictionaries kept in step.

Each public function costs time in proportion to the program. For many edits use `add_states_`,
`set_states_` and `remove_states_`, which pay that once and leave the generated code to the
`sync_signature_` that ends a pass. `StateNames.fresh` finds free names for them.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import CustomObjArgument, InputKind, InputSpec, TensorArgument
from torch.fx import Node

from exportkit._errors import (
    GraphError,
    GraphTypeError,
    require_type,
)
from exportkit._graph.names import Namespace
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._program.naming import lifted_name
from exportkit._program.signature import forget_value_
from exportkit._program.state.lookup import KINDS, Kind, input_specs, named_state
from exportkit._program.state.names import StateNames
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.strides import may_overlap_itself
from exportkit._text import did_you_mean, type_of
from exportkit._torch.codegen import set_name_
from exportkit._torch.objects import object_class, why_not_addable
from exportkit._torch.shapes.environments import mend_loaded_
from exportkit._torch.shapes.fake import (
    FakeTensorMode,
    fake_like,
    fake_mode_of,
    unset_fake_temporarily,
)
from exportkit._torch.storage import storage_key, view_key

_INPUT_KINDS = {kind: input_kind for input_kind, kind in KINDS.items()}
_ORDER = [InputKind.TOKEN, *KINDS, InputKind.USER_INPUT]


@dataclass(frozen=True)
class NewState:
    """The arguments of one `add_state_`."""

    name: str
    value: Any
    kind: Kind = "constant"
    persistent: bool = True


def add_state_(
    program: ExportedProgram,
    name: str,
    value: Any,
    *,
    kind: Kind = "constant",
    persistent: bool = True,
) -> Node:
    """Add a parameter, buffer, constant or custom object, and return its placeholder.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> ek.add_state_(program, "head.scale", torch.ones(3), kind="buffer")
        b_head_scale

    Args:
        program: The program to edit.
        name: A qualified name, with dots for modules. The modules need not exist.
        value: The tensor or object, which is not copied. Adding a tensor that the program already
            holds ties the two names. A plain tensor becomes a parameter that needs no gradient.
        kind: `"parameter"`, `"buffer"`, `"constant"` or `"object"`.
        persistent: Whether a buffer goes in `state_dict`. Only a buffer can set it to False.

    Returns:
        The new placeholder, which follows the others of its kind.

    Raises:
        GraphError: The name is in use or clashes with a module or a weight, or the value does not
            suit the kind.
    """
    require_type("name", name, str, error=GraphTypeError)
    (node,) = add_states_(program, [NewState(name, value, kind, persistent)])
    program.graph_module.recompile()
    return node


def set_state_(program: ExportedProgram, name: str, value: Any) -> None:
    """Replace a value under its name, and under every name that is tied to it.

    The old tensor is not written, so other programs that share it are not affected.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 1, bias=False), (torch.ones(2),))
        >>> ek.set_state_(program, "weight", torch.tensor([[2.0, 3.0]]))
        >>> program.module()(torch.ones(2)).item()
        5.0

    Args:
        program: The program to edit.
        name: The qualified name of a parameter, buffer, constant or custom object.
        value: A tensor of the same shape, dtype and device, or an object of the same class. A
            tensor with other strides is copied, because the graph may rely on the old ones.

    Raises:
        GraphError: There is no such state, or the value differs in more than its contents.
    """
    require_type("name", name, str, error=GraphTypeError)
    set_states_(program, {name: value})


def remove_state_(program: ExportedProgram, name: str) -> None:
    """Remove state that the graph no longer uses. Names that are tied to it stay.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
        >>> (linear,) = ek.named_state(program)["bias"].node.users
        >>> linear.update_arg(2, None)
        >>> ek.remove_state_(program, "bias")
        >>> list(program.state_dict)
        ['weight']

    Args:
        program: The program to edit.
        name: The qualified name of a parameter, buffer, constant or custom object.

    Raises:
        GraphError: There is no such state, or a node or an output still uses it.
    """
    require_type("name", name, str, error=GraphTypeError)
    remove_states_(program, [name])
    program.graph_module.recompile()


def add_states_(program: ExportedProgram, states: Sequence[NewState]) -> list[Node]:
    """Add all of these or none, and return their placeholders in the same order."""
    specs = input_specs(program)
    names = StateNames(program)
    for state in states:
        names.claim(state.name)
    states = [_checked(state) for state in states]
    mode = detect_fake_mode(program) or FakeTensorMode()
    fakes = [_fake(state.value, mode) for state in states]

    graph = program.graph
    anchors = _anchors(program, specs)
    namespace = Namespace(node.name for node in graph.nodes)
    added = {}
    for index in sorted(range(len(states)), key=lambda i: _ORDER.index(_kind(states[i]))):
        state, kind = states[index], _kind(states[index])
        name = namespace.claim(lifted_name(kind, state.name))
        with graph.inserting_before(anchors[kind]):
            node = added[index] = graph.placeholder(name)
        set_name_(node, name)  # fx would avoid the name of an erased node too.
        specs[node] = _hold_(program, node, state, fakes[index])
    program.graph_signature.input_specs[:] = [specs[node] for node in sorted(specs)]
    mend_loaded_(program.graph_module)
    return [added[index] for index in range(len(states))]


def set_states_(program: ExportedProgram, values: Mapping[str, Any]) -> None:
    """Replace all of these or none."""
    input_specs(program)  # Refuses a signature that is out of step.
    held = _held(program, values)
    sharing = defaultdict(list)
    for name, value in held.items():
        sharing[storage_key(value)].append(name)
    updates = {}
    for name, value in values.items():
        new = _replacement(name, held[name], value)
        neighbours = sharing[storage_key(held[name])]
        tied = [other for other in neighbours if view_key(held[other]) == view_key(held[name])]
        if tied != neighbours and storage_key(held[name]) in _written_storages(program):
            raise GraphError(
                f"{neighbours} are views of one tensor that the program mutates, and replacing "
                f"{name!r} would part them. Copy into its value in place instead."
            )
        updates.update(_as_each_holds(new, {other: held[other] for other in tied}))
    for name, value in updates.items():
        (program.state_dict if name in program.state_dict else program.constants)[name] = value
    mend_loaded_(program.graph_module)


def remove_states_(program: ExportedProgram, names: Iterable[str]) -> None:
    """Remove all of these or none."""
    specs, names = input_specs(program), set(names)
    _held(program, names)
    doomed = {spec.target: node for node, spec in specs.items() if spec.target in names}
    updated = {s.target for s in program.graph_signature.output_specs if "USER" not in s.kind.name}
    for name, node in doomed.items():
        if node.users or name in updated:
            users = ", ".join(user.name for user in node.users) or "an output that updates it"
            raise GraphError(f"{name!r} is still used by {users}. Replace those uses first.")
    for node in doomed.values():
        del specs[node]
        program.graph.erase_node(node)
    for name in names:
        forget_value_(program, name)
    program.graph_signature.input_specs[:] = specs.values()
    gone = {node.name for node in doomed.values()}
    for entry in program.module_call_graph[1:]:
        call = entry.signature
        if call and any(argument.name in gone for argument in (*call.inputs, *call.outputs)):
            entry.signature = None
    mend_loaded_(program.graph_module)


def copy_mutated_state_(program: ExportedProgram) -> None:
    """Give the program its own copy of what it writes, and of all that is tied to that."""
    for name, value in copies_of_mutated_state(program).items():
        (program.state_dict if name in program.state_dict else program.constants)[name] = value


def copies_of_mutated_state(program: ExportedProgram) -> dict[str, Any]:
    """A copy, by name, of each value whose memory the program writes. Ties among them are kept."""
    written = _written_storages(program)
    copies, copy_tensor, memo = {}, TensorCopier(), dict[int, object]()
    with unset_fake_temporarily():
        # After a strict export, a tied name may have a value and no placeholder.
        for name, value in {**program.constants, **program.state_dict}.items():
            if storage_key(value) not in written:
                continue
            if not isinstance(value, torch.Tensor):
                # An object that cannot be copied, such as a process group, is there to share.
                with suppress(TypeError, RuntimeError):
                    copies[name] = copy.deepcopy(value, memo)
            elif not value.is_meta and fake_mode_of(value) is None:
                copies[name] = copy_tensor(value)
    return copies


def _written_storages(program: ExportedProgram) -> set[int]:
    return {storage_key(state.value) for state in named_state(program).values() if state.mutated}


def _kind(state: NewState) -> InputKind:
    return _INPUT_KINDS[state.kind]


def _checked(state: NewState) -> NewState:
    """The request with its value in the form that a program holds."""
    require_type("kind", state.kind, str, error=GraphTypeError)
    if state.kind not in _INPUT_KINDS:
        raise GraphError(f"kind must be one of {list(_INPUT_KINDS)}, not {state.kind!r}")
    if not state.persistent and state.kind != "buffer":
        raise GraphError(f"persistent=False needs kind='buffer', not {state.kind!r}")
    subject, found = f"{state.kind} {state.name!r}", type_of(state.value)
    if state.kind != "object":
        require_type(f"the value of {subject}", state.value, torch.Tensor, error=GraphTypeError)
    elif object_class(state.value) is None:
        raise GraphTypeError(
            f"the value of {subject} must be of a class registered with torch, not {found}"
        )
    elif reason := why_not_addable(state.value):
        raise GraphError(f"cannot add {subject}: {reason}.")
    return replace(state, value=_as_held(state.value, parameter=state.kind == "parameter"))


def _as_held(value: Any, *, parameter: bool, requires_grad: bool = False) -> Any:
    if not isinstance(value, torch.Tensor) or (parameter and isinstance(value, nn.Parameter)):
        return value
    with unset_fake_temporarily():
        if parameter:
            return nn.Parameter(value.detach(), requires_grad)
        return value.detach() if value.requires_grad or isinstance(value, nn.Parameter) else value


def _as_each_holds(new: Any, olds: dict[str, Any]) -> dict[str, Any]:
    """`new` as one parameter for the names that held a parameter, and plain for the others."""
    forms = {}
    for old in olds.values():
        parameter = isinstance(old, nn.Parameter)
        forms[parameter] = _as_held(
            new, parameter=parameter, requires_grad=parameter and old.requires_grad
        )
    return {name: forms[isinstance(old, nn.Parameter)] for name, old in olds.items()}


def _fake(value: Any, mode: FakeTensorMode) -> Any:
    if isinstance(value, torch.Tensor):
        return fake_like(value, mode)
    return CustomObjArgument("", str(object_class(value)))


def _anchors(program: ExportedProgram, specs: dict[Node, InputSpec]) -> dict[InputKind, Node]:
    """For each kind, the node that a new placeholder goes before."""
    anchors = dict.fromkeys(KINDS, next(iter(program.graph.nodes)))
    last = {spec.kind: node for node, spec in specs.items()}
    for kind in KINDS:
        earlier = [last[other] for other in _ORDER[: _ORDER.index(kind) + 1] if other in last]
        if earlier:
            anchors[kind] = max(earlier).next
    return anchors


def _hold_(program: ExportedProgram, node: Node, state: NewState, fake: Any) -> InputSpec:
    """Store the value of a new placeholder, and return its spec."""
    saved = state.kind == "parameter" or (state.kind == "buffer" and state.persistent)
    (program.state_dict if saved else program.constants)[state.name] = state.value
    if state.kind == "object":
        node.meta["val"] = replace(fake, name=node.name)
        return InputSpec(InputKind.CUSTOM_OBJ, replace(fake, name=node.name), state.name)
    node.meta["val"] = fake
    persistent = state.persistent if state.kind == "buffer" else None
    return InputSpec(_kind(state), TensorArgument(node.name), state.name, persistent)


def _held(program: ExportedProgram, needed: Iterable[str]) -> dict[str, Any]:
    """Every value by name, even one that has no placeholder, as after a strict export."""
    held = {**program.constants, **program.state_dict}
    for name in needed:
        if name not in held:
            hint = did_you_mean(str(name), held, "named_state lists the names")
            raise GraphError(f"the program has no state named {name!r}; {hint}")
    return held


def _summary(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return object_class(value) or type_of(value)
    layout = "" if value.layout is torch.strided else f" ({value.layout})"
    return f"{type_of(value)} on {value.device}{layout}"


def _replacement(name: str, old: Any, new: Any) -> Any:
    """`new`, laid out in memory as `old` is."""
    if _summary(new) != _summary(old):
        error = GraphError if torch.is_tensor(new) == torch.is_tensor(old) else GraphTypeError
        raise error(
            f"{name!r} is {_summary(old)}, but the new value is {_summary(new)}. To change that, "
            "add it under another name with add_state_, and rewrite the nodes that use it."
        )
    strided = isinstance(old, torch.Tensor) and old.layout is torch.strided
    if not strided or new.stride() == old.stride():
        return new
    if may_overlap_itself(zip(old.stride(), old.shape, strict=True)):
        raise GraphError(
            f"{name!r} is an expanded or unfolded tensor with strides {old.stride()}, which the "
            "graph may rely on. Give a value with the same strides."
        )
    with unset_fake_temporarily(), torch.inference_mode(False):
        laid_out = new.new_empty_strided(old.shape, old.stride())
        # The method `copy_` would ask for the device of a fake tensor, which may not exist.
        return torch.ops.aten.copy_.default(laid_out, new.detach())
