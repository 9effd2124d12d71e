"""Finding the value of each leaf in a request, and what is wrong with all but its tensors."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from exportkit._contract.check import matching
from exportkit._contract.convert.spelling import (
    is_optional,
    is_same_json,
    json_form,
    json_key,
    shown,
)
from exportkit._contract.spec import (
    ConstantLeaf,
    ContainerNode,
    NumberLeaf,
    Spec,
    SpecNode,
    argument_path,
)
from exportkit._contract.text import describe
from exportkit._errors import Violation
from exportkit._text import MAX_SHOWN, counted, did_you_mean, listed

_ABSENT: Any = object()


class RequestWalk:
    """It goes only as deep as the contract does, however the request is nested.

    Attributes:
        values: By path, each number and constant as the program takes it, and each tensor as it
            was sent.
    """

    def __init__(self, spec: Spec, request: object, drops_extra: bool) -> None:
        self.values: dict[str, Any] = {}
        self.violations: list[Violation] = []
        self._drops_extra = drops_extra
        if not isinstance(request, Mapping):
            self._wrong("signature", "", "a mapping from argument names to values", request)
            return
        arguments = [(each.name, each.value, argument_path(each.name)) for each in spec.arguments]
        self._by_key("signature", "", arguments, request, lambda key: argument_path(str(key)))

    def _wrong(self, code: str, path: str, expected: str, value: object) -> None:
        message = f"expected {expected}, got {shown(value)}"
        self.violations.append(Violation(code, path, None, expected, shown(value), message))

    def _node(self, node: SpecNode, value: Any, path: str) -> None:
        match node:
            case ContainerNode():
                self._container(node, value, path)
            case ConstantLeaf():
                self._constant(node, value, path)
            case NumberLeaf():
                self._number(node, value, path)
            case _:
                self.values[path] = value

    def _container(self, node: ContainerNode, value: Any, path: str) -> None:
        children: Any = None
        if value is _ABSENT:
            children = [_ABSENT] * len(node.keys)
        elif node.kind == "custom" and matching.has_type_of(value, node):
            children = matching.open_custom(value, node)
        elif node.kind == "record" and matching.has_type_of(value, node):
            value = {node.label(key): x for key, x in matching.fields_of(value, node).items()}
        elif node.kind != "mapping" and isinstance(value, list | tuple):
            children = value
        if children is not None and len(children) == len(node.keys):
            for key, child, item in zip(node.keys, node.children, children, strict=True):
                self._node(child, item, node.path_to(path, key))
        elif node.kind != "sequence" and isinstance(value, Mapping):
            pairs = zip(node.keys, node.children, strict=True)
            wanted = [(node.label(key), child, node.path_to(path, key)) for key, child in pairs]
            self._by_key("structure", path, wanted, value, lambda key: node.path_to(path, key))
        else:
            self._wrong("structure", path, describe(node), value)

    def _by_key(
        self,
        code: str,
        path: str,
        children: Sequence[tuple[Hashable, SpecNode, str]],
        given: Mapping[Any, Any],
        path_to: Callable[[Hashable], str],
    ) -> None:
        """`children` has the key, the spec and the path of each child."""
        used, wanted = set(), {key: node for key, node, _ in children}
        for key, node, place in children:
            sent = key if key in given or json_key(key) in wanted else json_key(key)
            if sent in given:
                used.add(sent)
                self._node(node, given[sent], place)
            elif is_optional(node):
                self._node(node, _ABSENT, place)
            else:
                message = f"missing; expected {describe(node)}"
                self.violations.append(Violation(code, place, None, key, None, message))
        if len(given) > len(used) and not self._drops_extra:
            self._unknown(code, path, [key for key in given if key not in used], wanted, path_to)

    def _unknown(
        self,
        code: str,
        path: str,
        keys: list[Any],
        wanted: Mapping[Hashable, SpecNode],
        path_to: Callable[[Hashable], str],
    ) -> None:
        known = list(map(json_key, wanted))
        for key in keys[:MAX_SHOWN]:
            text = key[:80] if isinstance(key, str) else shown(key)
            hint = did_you_mean(text, known, f"the program takes {listed(known) or 'no keys'}")
            self.violations.append(
                Violation(code, path_to(text), None, None, text, f"unknown key; {hint}")
            )
        if len(keys) > MAX_SHOWN:
            message = f"has {counted(len(keys) - MAX_SHOWN, 'more unknown key')}"
            self.violations.append(Violation(code, path, None, None, len(keys), message))

    def _constant(self, leaf: ConstantLeaf, value: Any, path: str) -> None:
        wanted = matching.constant_value(leaf)
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        is_same = value is _ABSENT or is_same_json(value, json_form(wanted))
        if is_same or (type(value) is type(wanted) and matching.is_constant(value, leaf)):
            self.values[path] = wanted
        else:
            self._wrong("value", path, f"{describe(leaf)}, which the program has built in", value)

    def _number(self, leaf: NumberLeaf, value: Any, path: str) -> None:
        kind = {"int": int, "float": float, "bool": bool}[leaf.type]
        if (kind is bool or not isinstance(value, bool)) and isinstance(value, numbers.Real):
            with suppress(OverflowError, ValueError):
                number = kind(value)
                if kind is float or (number == value and abs(number) < 2**63):
                    self.values[path] = number
                    return
        self._wrong("type", path, describe(leaf), value)
