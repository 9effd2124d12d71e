"""Naming placeholders and other nodes as torch's exporter does.

Callers count on the suffixes that torch chooses, so this module numbers names by torch's rules and
not by those of `_graph.names.Namespace`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import (
    CustomObjArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
)
from torch.fx import GraphModule

from exportkit._graph.names import name_bodies_
from exportkit._graph.walk import placeholders
from exportkit._program.arguments import is_argument_name
from exportkit._program.naming import PREFIXES, lifted_name, path_name
from exportkit._torch.fx.codegen import set_name_
from exportkit._torch.trees.pytree import pytree
from exportkit.compat._signatures import _bind_signature_to_inputs

placeholder_prefixes = {InputKind.USER_INPUT: "", **PREFIXES, InputKind.TOKEN: "token"}
"""What the name of each kind of placeholder starts with."""

_NUMBERED = re.compile(r"(?P<stem>.*)_(?P<number>\d+)")
_TRACER_PREFIX = re.compile("^(L__self___|self_)")
_ANONYMOUS = re.compile(r"arg\d+_1")


def placeholder_naming_pass(
    gm: GraphModule,
    export_graph_signature: ExportGraphSignature,
    mod: torch.nn.Module,
    fake_args: tuple[Any, ...],
    fake_kwargs: dict[str, Any],
    fake_params_buffers: dict[str, Any],
    constants: dict[str, Any],
) -> None:
    """Name the placeholders of a graph that was just traced from `mod` with these arguments.

    The signature, the subgraphs and the keys of custom objects in `constants` are updated to match.
    If `mod` is a graph module, each placeholder takes the `custom` tags of the node that it is for.
    """
    specs = export_graph_signature.input_specs
    renamed: dict[str, str] = {}
    counts: dict[str, int] = {}
    taken: set[str] = set()
    for old, wanted in _wanted_names(specs, _bind_signature_to_inputs(mod, fake_args, fake_kwargs)):
        if not is_argument_name(wanted):
            taken.add(wanted)
        _rename_without_collisions(renamed, counts, taken, old, wanted, is_placeholder=True)
    named = [node.name for node in placeholders(gm.graph)] + [spec.arg.name for spec in specs]
    if unknown := [name for name in named if name not in renamed]:
        raise AssertionError(f"neither the arguments nor the signature account for {unknown[0]!r}")
    for node in gm.graph.nodes:
        if node.op != "placeholder":
            _rename_without_collisions(renamed, counts, taken, node.name, node.name)

    _inherit_tags_(gm, mod, specs, renamed)
    _rename_nodes_(gm, renamed)
    _rename_signature_(export_graph_signature, renamed)
    _rename_objects_(constants, renamed)


def _name_hoo_subgraph_placeholders(gm: GraphModule) -> None:
    """Name the placeholders of every higher-order op's bodies after the op's operands."""
    name_bodies_(gm)


def _rename_without_collisions(
    name_map: dict[str, str],
    find_available: dict[str, int],
    used_names: set[str],
    orig_name: str,
    name: str,
    is_placeholder: bool = False,
) -> str:
    """Claim `name`, with the next free number if it is used, and record it for `orig_name`.

    Args:
        name_map: The new name for each old name so far.
        find_available: The highest number given out for each stem.
        used_names: The names that are claimed.
        orig_name: The key for `name_map`.
        name: The wanted name.
        is_placeholder: If true, a used `x_1` becomes `x_1_1`. Otherwise it becomes `x_2`.
    """
    numbered = None if is_placeholder else _NUMBERED.match(name)
    stem = numbered["stem"] if numbered else name
    number = find_available.get(stem, 0)
    while name in used_names:
        number += 1
        name = f"{stem}_{number}"
    if numbered := _NUMBERED.match(name):
        highest = find_available.get(numbered["stem"], 0)
        find_available[numbered["stem"]] = max(highest, int(numbered["number"]))
    used_names.add(name)
    name_map[orig_name] = name
    return name


def _wanted_names(specs: list[InputSpec], arguments: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The current and the wanted name of each input. User inputs come first, to win any clash."""
    inputs = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
    wanted = (
        path_name(argument, path)
        for argument, value in arguments.items()
        for path, _ in pytree.tree_leaves_with_path(value)
    )
    yield from zip(inputs, wanted, strict=False)
    for spec in specs:
        if spec.kind is not InputKind.USER_INPUT:
            yield spec.arg.name, _state_name(spec)


def _state_name(spec: InputSpec) -> str:
    return lifted_name(spec.kind, _TRACER_PREFIX.sub("", spec.target or ""))


def _inherit_tags_(
    gm: GraphModule, source: torch.nn.Module, specs: list[InputSpec], renamed: dict[str, str]
) -> None:
    if not isinstance(source, GraphModule):
        return
    tags = {node.name: node.meta["custom"] for node in source.graph.nodes if "custom" in node.meta}
    # In the source, the node that reads state has the placeholder's name without its prefix.
    origins = {
        spec.arg.name: _state_name(spec).removeprefix(PREFIXES[spec.kind])
        for spec in specs
        if spec.kind in PREFIXES
    }
    merged = {}
    for node in placeholders(gm.graph):
        inherited = tags.get(origins.get(node.name), tags.get(renamed[node.name]))
        if inherited is not None:
            own = node.meta.get("custom") or {}
            if clashes := [key for key in own.keys() & inherited if own[key] != inherited[key]]:
                raise AssertionError(
                    f"'{node.name}' and the node that it came from disagree on the custom tag "
                    f"{clashes[0]!r}"
                )
            merged[node] = own | inherited
    for node, custom in merged.items():
        node.meta["custom"] = custom


def _rename_nodes_(gm: GraphModule, renamed: dict[str, str]) -> None:
    for node in gm.graph.nodes:
        set_name_(node, renamed[node.name])
        if node.op == "placeholder":
            node.target = node.name
            if isinstance(value := node.meta.get("val"), CustomObjArgument):
                node.meta["val"] = replace(value, name=node.name)
    name_bodies_(gm)
    gm.recompile()


def _rename_signature_(signature: ExportGraphSignature, renamed: dict[str, str]) -> None:
    for spec in signature.input_specs:
        spec.arg = replace(spec.arg, name=renamed[spec.arg.name])
        if spec.kind is InputKind.CUSTOM_OBJ and spec.target in renamed:
            spec.target = renamed[spec.target].removeprefix(PREFIXES[spec.kind])
    for result in signature.output_specs:
        result.arg = replace(result.arg, name=renamed.get(result.arg.name, result.arg.name))
        if result.kind is OutputKind.USER_INPUT_MUTATION and result.target in renamed:
            result.target = renamed[result.target]


def _rename_objects_(constants: dict[str, Any], renamed: dict[str, str]) -> None:
    """Key a custom object that was an anonymous input by the name that it has now."""
    for old in [name for name in constants if name in renamed and _ANONYMOUS.match(name)]:
        still_anonymous = renamed[old].removeprefix(PREFIXES[InputKind.CUSTOM_OBJ]) == old
        if not still_anonymous and not isinstance(constants[old], torch.Tensor):
            constants[renamed[old]] = constants.pop(old)
