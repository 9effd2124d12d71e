"""Finding the node of another program that stands for each node of the reference.

Names alone cannot tell, as decomposing gives them out anew. But every node records the call of a
torch function and the module that it came from, and keeps that through passes, decomposing and
saving. Where this provenance leaves several candidates, the values decide.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from exportkit._compare.distance import distance
from exportkit._compare.outcomes import in_order, result_names
from exportkit._compare.replay import Replay, Seen, Tensors, result_nodes
from exportkit._graph.calls import READS_SHAPE_ONLY
from exportkit._graph.stacks import module_name, stack_of
from exportkit._graph.walk import flatten
from exportkit._torch.origins import call_id, is_inside_replacement, traced_from
from exportkit._torch.transforms import is_type_assertion

Values = Mapping[Node, torch.Tensor]


def matched_values(reference: Replay, other: Replay, values: Values) -> Seen:
    """The tensors of `other`, which are in `values`, under the calls of the reference."""
    own, _ = reference.record()
    candidates = _candidates(own, values)
    chains = {node: _folded_into(node, candidates, own) for node in candidates}
    open_cases = {node for node in candidates if len(candidates[node]) > 1 or len(chains[node]) > 1}
    pairs = {node: found[0] for node, found in candidates.items() if node not in open_cases}
    if open_cases:
        # Forcing the sure pairs keeps the error of earlier ops out of the choice.
        undecided = {each for node in open_cases for each in chains[node]}
        local = dict(own)

        def keep(node: Node, tensors: Tensors) -> None:
            if node in undecided:
                local[node] = tensors[None].clone()

        reference.run_forced(keep, _by_slot(reference, pairs, values))
        for node in open_cases:
            options = [(ours, theirs) for ours in chains[node] for theirs in candidates[node]]
            ours, theirs = min(options, key=lambda o: distance(values[o[1]], local[o[0]]).rms)
            pairs[ours] = theirs
    names, wanted = result_names(other.program), result_names(reference.program)
    results = in_order(result_nodes(other.program), names, wanted)
    for ours, theirs in zip(result_nodes(reference.program), results, strict=True):
        # A result that is written after its node made it no longer has that node's value.
        if _is_final(ours, reference, own) and _is_final(theirs, other, values):
            pairs.setdefault(ours, theirs)
            if not _readers(ours) - {ours.graph.output_node()}:
                pairs[ours] = theirs
    return _by_slot(reference, pairs, values)


def _is_final(node: Any, replay: Replay, values: Values) -> bool:
    is_tensor = isinstance(node, Node) and node in values
    return is_tensor and all(writer <= node for writer in replay.memory.writers(node))


def _by_slot(reference: Replay, pairs: Mapping[Node, Node], values: Values) -> Seen:
    seen: Seen = {
        node: {
            slot: values[pairs[holder]]
            for slot, holder in slots.items()
            if holder in pairs and not isinstance(slot, Node)
        }
        for node, slots in reference.slots.items()
    }
    return {node: tensors for node, tensors in seen.items() if tensors}


def _call_of(node: Node) -> Hashable:
    return (call_id(node), module_name(node)) if call_id(node) else None


def _module_call_of(node: Node) -> Hashable:
    return tuple(stack_of(node))[-1:] if module_name(node) else None


def _candidates(own: Values, values: Values) -> dict[Node, list[Node]]:
    """For each node of the reference that has any, the other's nodes that may stand for it.

    The first of these that has a value of the right shape is taken: the results of the same call
    of a torch function, those that were traced from the node, those of the same call of a module,
    and the node of the same name.
    """
    by_name = {node.name: node for node in values}
    by_call = _grouped(values, _call_of)
    known_calls = set(map(_call_of, own)) - {None}
    strangers = [node for node in values if _call_of(node) not in known_calls]
    strangers = [node for node in strangers if not is_inside_replacement(node)]
    by_origin, by_module = _grouped(strangers, traced_from), _grouped(strangers, _module_call_of)
    found = {}
    for node, value in own.items():
        namesakes = filter(None, [by_name.get(node.name)])
        twins = [x for x in namesakes if x.target == node.target and _call_of(x) == _call_of(node)]
        groups: list[tuple[Iterable[Node], Callable[[Node], Hashable]]] = []
        if _call_of(node) is None or _is_result_of(node, _call_of):
            groups += [(by_call.get(_call_of(node), ()), _call_of)]
            groups += [(by_origin.get(node.name, ()), traced_from)]
        if _is_result_of(node, _module_call_of):
            groups += [(by_module.get(_module_call_of(node), ()), _module_call_of)]
        results = [[each for each in group if _is_result_of(each, key)] for group, key in groups]
        for options in (*results, twins):
            fitting = [each for each in options if _fits(values[each], value)]
            if fitting:
                found[node] = _most_alike(node, fitting)
                break
    for node, replacement in _replacements(found, own).items():
        if replacement in values and _fits(values[replacement], own[node]):
            found[node] = [replacement]
    return found


def _grouped(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> dict[Hashable, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        if key(node):
            groups[key(node)].append(node)
    return groups


def _readers(node: Node) -> set[Node]:
    """The users that read the node's elements."""
    return {u for u in node.users if u.target not in READS_SHAPE_ONLY and not is_type_assertion(u)}


def _is_result_of(node: Node, key: Callable[[Node], Hashable]) -> bool:
    """Whether a value leaves the group of nodes that have the same key, or is its last."""
    readers = _readers(node)
    return not readers or any(user.op == "output" or key(user) != key(node) for user in readers)


def _fits(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    return theirs.shape == ours.shape and theirs.is_floating_point() == ours.is_floating_point()


def _most_alike(node: Node, options: list[Node]) -> list[Node]:
    """The options with the latest first. Of an op's several results, the one at the same index."""
    if node.target is operator.getitem:
        same = [o for o in options if o.target is node.target and o.args[1] == node.args[1]]
        options = same or options
    return options[::-1]


def _replacements(found: Mapping[Node, list[Node]], own: Values) -> dict[Node, Node]:
    """For nodes without a candidate, the node without provenance that their users read instead."""
    replacements = {}
    for user, (theirs, *_) in found.items():
        if user.target == theirs.target:
            for ours, operand in zip(flatten(user.args), flatten(theirs.args), strict=False):
                both = isinstance(ours, Node) and isinstance(operand, Node)
                if both and ours in own and ours not in found and _call_of(operand) is None:
                    replacements[ours] = operand
    return replacements


def _folded_into(node: Node, candidates: Mapping[Node, list[Node]], own: Values) -> list[Node]:
    """The node, and the ops after it that are gone and whose work its counterpart may now do.

    After a batch norm is folded, the convolution has its old provenance but the norm's value. Other
    ops that read the convolution may be gone too, because nothing used their results.
    """
    chain = [node]
    for last in chain:
        readers = [_holder_of_result(reader, own) for reader in sorted(_readers(last))]
        if not any(reader in candidates or reader.op == "output" for reader in readers):
            alike = (r for r in readers if r in own and own[r].shape == own[node].shape)
            chain += [reader for reader in alike if reader not in chain]
    return chain


def _holder_of_result(call: Node, own: Values) -> Node:
    """The call, or the `getitem` that has its tensor."""
    return call if call in own else next((item for item in call.users if item in own), call)
