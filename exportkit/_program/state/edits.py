"""Adding, replacing and removing state, with graph, signature and dictionaries kept in step.

Users call these for every weight in turn, so an edit only scans lists of names, and the graph's
code is generated when it is next needed. Nothing is remembered between edits, because users also
edit programs by hand. A pass uses `add_states_` and `remove_states_`, which scan once for many
edits. `StateNames.fresh` finds free names for new state.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import CustomObjArgument, InputKind, InputSpec, TensorArgument
from torch.fx import Node

from exportkit._errors import GraphError, GraphTypeError, require_type
from exportkit._graph.names import Namespace
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._program.naming import lifted_name
from exportkit._program.signature import finish_edit_, forget_value_
from exportkit._program.state.inputs import Inputs
from exportkit._program.state.lookup import (
    KINDS,
    Kind,
    has_ties,
    input_specs,
    named_state,
    values_of,
)
from exportkit._program.state.names import StateNames
from exportkit._tensors.copy import TensorCopier
from exportkit._tensors.strides import may_overlap_itself
from exportkit._text import did_you_mean, type_of
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.fx.lazy_code import recompile_later_
from exportkit._torch.objects import object_class, why_not_addable
from exportkit._torch.shapes.environments import mend_loaded_, mode_of_inputs
from exportkit._torch.shapes.fake import (
    FakeTensorMode,
    fake_like,
    fake_mode_of,
    unset_fake_temporarily,
)
from exportkit._torch.storage import storage_key, view_key

_INPUT_KINDS = {kind: input_kind for input_kind, kind in KINDS.items()}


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
    recompile_later_(program.graph_module)
    return node


def set_state_(program: ExportedProgram, name: str, value: Any, *, retype: bool = False) -> None:
    """Replace a value under its name, and under every name that is tied to it.

    The old tensor is not written, so other programs that share it are not affected.

    Examples:
        >>> program = torch.export.export(torch.nn.Linear(2, 1, bias=False), (torch.ones(2),))
        >>> ek.set_state_(program, "weight", torch.tensor([[2.0, 3.0]]))
        >>> program.module()(torch.ones(2)).item()
        5.0
        >>> ek.set_state_(program, "weight", torch.ones(3, 2), retype=True)
        >>> print(ek.InputContract.from_program(program).outputs["output"].shape)
        (3,)

    Args:
        program: The program to edit.
        name: The qualified name of a parameter, buffer, constant or custom object.
        value: A tensor of the same shape, dtype and device, or an object of the same class. A
            tensor with other strides is copied, because the graph may rely on the old ones.
        retype: Whether the tensor may have another dtype or shape. The recorded types after it are
            then updated, as by `sync_signature_`. Add any nodes that the new type needs first, such
            as those that dequantize it. Numbers that export took from the old shape do not change.

    Raises:
        GraphError: There is no such state, or the value differs in more than it may. With `retype`,
            a node cannot take the new type, or could do so for only some of the program's sizes.
    """
    require_type("name", name, str, error=GraphTypeError)
    require_type("program", program, ExportedProgram)
    _require_state(program, [name])
    held = ChainMap(program.state_dict, program.constants)
    old, new = held[name], _replacement(name, held[name], value, retype)
    others = held if has_ties(program, old) else [name]
    sharing = [other for other in others if storage_key(held[other]) == storage_key(old)]
    tied = {other: held[other] for other in sharing if view_key(held[other]) == view_key(old)}
    if len(tied) < len(sharing) and storage_key(old) in _written_storages(program):
        raise GraphError(
            f"{sharing} are views of one tensor that the program mutates, and replacing "
            f"{name!r} would part them. Copy into its value in place instead."
        )
    values = _for_tied_names(new, tied)
    if type_of(new) != type_of(old):
        specs = input_specs(program)
        changed = {node: values[str(s.target)] for node, s in specs.items() if s.target in values}
        try:
            finish_edit_(program, recheck=True, new_state=changed)
        except GraphError as error:
            raise GraphError(f"{name!r} cannot become {type_of(new)}: {error}") from error
    _replace_values_(program, values)
    mend_loaded_(program.graph_module)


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
    recompile_later_(program.graph_module)


def add_states_(program: ExportedProgram, states: Sequence[NewState]) -> list[Node]:
    """Add all of these or none, and return their placeholders in the same order."""
    inputs = Inputs(program)
    names = StateNames(program)
    for state in states:
        names.claim(state.name)
    states = [_checked(state) for state in states]
    mode = mode_of_inputs(program.graph) or detect_fake_mode(program) or FakeTensorMode()
    fakes = {s.name: fake_like(s.value, mode) for s in states if s.kind != "object"}
    ends = {kind: inputs.end_of(_INPUT_KINDS[kind]) for kind in {state.kind for state in states}}

    graph = program.graph
    namespace = Namespace(map(attrgetter("name"), graph.nodes))
    added: dict[str, Node] = {}
    wishes = {s.name: namespace.claim(lifted_name(_INPUT_KINDS[s.kind], s.name)) for s in states}
    # Each goes in front of the one before, so that no insertion moves the place of a later one.
    for state in sorted(states, key=lambda state: list(_INPUT_KINDS).index(state.kind))[::-1]:
        position, earlier = ends[state.kind]
        with graph.inserting_before(earlier.next if earlier else next(iter(graph.nodes))):
            node = added[state.name] = graph.placeholder(wishes[state.name])
        set_name_(node, wishes[state.name])  # fx adds a suffix if an erased node had this name.
        inputs.specs.insert(position, _spec_of(node, state, fakes.get(state.name)))
    for state in states:
        saved = state.kind == "parameter" or (state.kind == "buffer" and state.persistent)
        (program.state_dict if saved else program.constants)[state.name] = state.value
    mend_loaded_(program.graph_module)
    return [added[state.name] for state in states]


def remove_states_(program: ExportedProgram, names: Iterable[str]) -> None:
    """Remove all of these or none."""
    inputs, names = Inputs(program), set(names)
    _require_state(program, names)
    removed = inputs.of_state(names)
    updated = {s.target for s in program.graph_signature.output_specs if "USER" not in s.kind.name}
    for position, node in removed.items():
        if (name := inputs.specs[position].target) in updated or node.users:
            users = ", ".join(user.name for user in node.users) or "an output that updates it"
            raise GraphError(f"{name!r} is still used by {users}. Replace those uses first.")
    for position, node in reversed(removed.items()):
        del inputs.specs[position]
        program.graph.erase_node(node)
    for name in names:
        forget_value_(program, name)
    gone = {node.name for node in removed.values()}
    for entry in filter(attrgetter("signature"), program.module_call_graph[1:]):
        call = entry.signature
        if call and any(argument.name in gone for argument in (*call.inputs, *call.outputs)):
            entry.signature = None
    mend_loaded_(program.graph_module)


def copy_mutated_state_(program: ExportedProgram) -> None:
    """Give the program its own copy of the state that it writes, and of all that is tied to it."""
    _replace_values_(program, copies_of_mutated_state(program))


def copies_of_mutated_state(program: ExportedProgram) -> dict[str, Any]:
    """A copy, by name, of each value whose memory the program writes. Ties among them are kept."""
    written = _written_storages(program)
    copies, copy_tensor, memo = {}, TensorCopier(), dict[int, object]()
    with unset_fake_temporarily():
        for name, value in values_of(program).items():
            if storage_key(value) not in written:
                continue
            if not isinstance(value, torch.Tensor):
                # An object that cannot be copied, such as a process group, stays shared.
                with suppress(TypeError, RuntimeError):
                    copies[name] = copy.deepcopy(value, memo)
            elif not value.is_meta and fake_mode_of(value) is None:
                copies[name] = copy_tensor(value)
    return copies


def _written_storages(program: ExportedProgram) -> set[int]:
    return {storage_key(state.value) for state in named_state(program).values() if state.mutated}


def _replace_values_(program: ExportedProgram, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        (program.state_dict if name in program.state_dict else program.constants)[name] = value


def _checked(state: NewState) -> NewState:
    """Check the arguments of one `add_state_`, and convert the value to suit its kind."""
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
    return replace(state, value=_converted(state.value, parameter=state.kind == "parameter"))


def _converted(value: Any, *, parameter: bool, requires_grad: bool = False) -> Any:
    """The same data as an `nn.Parameter`, or else as a plain tensor that needs no gradient."""
    if not isinstance(value, torch.Tensor) or (parameter and isinstance(value, nn.Parameter)):
        return value
    with unset_fake_temporarily():
        if parameter:
            return nn.Parameter(value.detach(), requires_grad)
        return value.detach() if value.requires_grad or isinstance(value, nn.Parameter) else value


def _for_tied_names(new: Any, olds: dict[str, Any]) -> dict[str, Any]:
    """The new value of each tied name. The names that held a parameter share one new parameter."""
    forms = {}
    can_learn = torch.is_tensor(new) and (new.is_floating_point() or new.is_complex())
    for old in olds.values():
        parameter = isinstance(old, nn.Parameter)
        forms[parameter] = _converted(
            new, parameter=parameter, requires_grad=parameter and old.requires_grad and can_learn
        )
    return {name: forms[isinstance(old, nn.Parameter)] for name, old in olds.items()}


def _spec_of(node: Node, state: NewState, fake: Any) -> InputSpec:
    """Record the type of a new placeholder, and return its spec."""
    if state.kind == "object":
        node.meta["val"] = CustomObjArgument(node.name, str(object_class(state.value)))
        return InputSpec(InputKind.CUSTOM_OBJ, copy.copy(node.meta["val"]), state.name)
    node.meta["val"] = fake
    persistent = state.persistent if state.kind == "buffer" else None
    return InputSpec(_INPUT_KINDS[state.kind], TensorArgument(node.name), state.name, persistent)


def _require_state(program: ExportedProgram, names: Iterable[str]) -> None:
    for name in names:
        if name not in program.state_dict and name not in program.constants:
            hint = did_you_mean(name, values_of(program), "named_state lists the names")
            raise GraphError(f"the program has no state named {name!r}; {hint}")


def _summary(value: Any) -> str:
    """All that a replacement must have in common with the old value, as text."""
    if not isinstance(value, torch.Tensor):
        return object_class(value) or type_of(value)
    layout = "" if value.layout is torch.strided else f" ({value.layout})"
    return f"{type_of(value)} on {value.device}{layout}"


def _replacement(name: str, old: Any, new: Any, retype: bool) -> Any:
    """Check that `new` can replace `old`, and return it or a copy with the strides of `old`."""
    tensors = torch.is_tensor(old) and torch.is_tensor(new)
    can_retype = tensors and (old.device, old.layout) == (new.device, new.layout)
    if _summary(new) != _summary(old) and not (retype and can_retype):
        error = GraphError if torch.is_tensor(new) == torch.is_tensor(old) else GraphTypeError
        way_out = "add it under another name with add_state_, and rewrite the nodes that use it"
        raise error(
            f"{name!r} is {_summary(old)}, but the new value is {_summary(new)}. To change that, "
            f"{'pass retype=True' if can_retype else way_out}."
        )
    strided = tensors and old.layout is torch.strided and old.shape == new.shape
    if not strided or new.stride() == old.stride():
        return new
    if may_overlap_itself(zip(old.stride(), old.shape, strict=True)):
        raise GraphError(
            f"{name!r} is an expanded or unfolded tensor with strides {old.stride()}, which the "
            "graph may rely on. Give a value with the same strides."
        )
    with unset_fake_temporarily(), torch.inference_mode(False):
        laid_out = new.new_empty_strided(old.shape, old.stride())
        # The method `copy_` would switch to a fake tensor's device, which this machine may lack.
        return torch.ops.aten.copy_.default(laid_out, new.detach())
