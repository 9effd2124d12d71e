"""Which qualified names new state can take.

`program.module()` sets each value as an attribute along its dotted name. So a new name must not
clash with another value, with a module, or with an attribute that modules have.
"""

from __future__ import annotations

import keyword
import re
from collections import ChainMap
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from exportkit._errors import GraphError
from exportkit._graph.names import Namespace, identifier
from exportkit._torch.spellings import MODULE_ATTRIBUTES

_NN_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))


class StateNames:
    """The qualified names that a program uses, and those that have been claimed since."""

    def __init__(self, program: ExportedProgram) -> None:
        self._attributes = {*dir(program.graph_module), *MODULE_ATTRIBUTES}
        self._program = program
        self._claimed: dict[str, Any] = {}
        self._values = ChainMap(self._claimed, program.state_dict, program.constants)
        self._modules: set[str] = set()
        self._namespaces: dict[str, Namespace] = {}

    def claim(self, name: str) -> None:
        """Take exactly this name, or raise `GraphError`."""
        if problem := self._problem(name):
            raise GraphError(f"cannot name new state {name!r}: {problem}. Choose another name.")
        self._add(name)

    def fresh(self, wanted: str) -> str:
        """Take and return `wanted` if it is free, or else a name like it with a numeric suffix.

        If a suffix does not help, as when a part of the path is a value, dots become underscores.
        """
        name = wanted
        base = wanted if self._problem(f"{wanted}_0") is None else re.sub(r"\W", "_", wanted)
        while self._problem(name):
            # A namespace makes identifiers, which have no dots, so we use only the suffix it picks.
            stem = identifier(base)
            namespace = self._namespaces.setdefault(base, Namespace([stem]))
            name = base + namespace.claim(stem).removeprefix(stem)
        self._add(name)
        return name

    def _add(self, name: str) -> None:
        self._claimed[name] = None
        if self._modules:
            self._modules.update(_parents(name))

    def _is_module(self, name: str) -> bool:
        if not self._modules:
            paths = [entry.fqn for entry in self._program.module_call_graph]
            # For a single name, searching the text of all names is quicker than splitting each.
            names = [*self._program.state_dict, *self._program.constants, *self._claimed]
            if not self._claimed and name not in paths and f"{name}." not in " ".join(names):
                return False
            self._modules = {"", *paths, *(path for each in names for path in _parents(each))}
        return name in self._modules

    def _problem(self, name: str) -> str | None:
        first, *rest = parts = name.split(".")
        if not all(re.fullmatch(r"[\w-]+", part) and not keyword.iskeyword(part) for part in parts):
            return "each dotted part must be letters, digits, '_' or '-', and not a Python keyword"
        if name in self._values:
            return "it is in use (set_state_ replaces a value)"
        if self._is_module(name):
            return "it is the path of a module"
        if weight := next((path for path in _parents(name) if path in self._values), None):
            return f"{weight!r} is a value, not a module"
        if first in self._attributes or not _NN_MODULE_ATTRIBUTES.isdisjoint(rest):
            return "it would hide an attribute of the program's module"
        return None


def _parents(name: str) -> list[str]:
    return [name[:index] for index, letter in enumerate(name) if letter == "."]
