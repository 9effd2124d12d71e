"""Python source that defines a user's function again in another script."""

from __future__ import annotations

import ast
import builtins
import inspect
import itertools
import symtable
import sys
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from exportkit._minify.repro.graph_source import literal


class _NoSourceError(Exception):
    """The value cannot be written as source text."""


def source_of(function: Any, name: str, taken: Collection[str]) -> str | None:
    """Statements that bind `name` to the function, and none of the `taken` names.

    They are its own source with all that it uses, or else an import. None if neither would work.
    """
    for embed in (True, False):
        try:
            return _Definitions(function, name, taken, embed).text
        except _NoSourceError:
            continue
    return None


class _Definitions:
    """Builds `text`, which defines a function and everything that it refers to.

    With `embed`, the functions and classes of the function's own module are copied as source,
    unless that module is an installed package. All else is imported or written as a literal.
    """

    def __init__(self, function: Any, name: str, taken: Collection[str], embed: bool) -> None:
        module = getattr(function, "__module__", None) or ""
        self._home = module if embed and not _is_installed(module) else None
        self._values: dict[str, Any] = dict.fromkeys(taken, self) | {"torch": sys.modules["torch"]}
        self._imports: list[str] = []
        self._blocks: list[str] = []
        self._bind(name, function)
        imports = "\n".join(dict.fromkeys(self._imports))
        self.text = "\n\n\n".join(filter(None, [imports, *self._blocks]))

    def _bind(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise _NoSourceError
            return
        self._values[name] = value
        if isinstance(value, ModuleType) and not value.__name__.startswith("torch.ops"):
            self._imports.append(f"import {value.__name__}{_alias(value.__name__, name)}")
        elif self._is_own(value) and value.__name__ == name:
            self._blocks.append(self._with_globals(_source(value), value))
        elif _is_importable(value) and not self._is_own(value):
            own = value.__name__
            self._imports.append(f"from {value.__module__} import {own}{_alias(own, name)}")
        else:
            self._blocks.append(f"{name} = {self._expression(value)}")

    def _is_own(self, value: Any) -> bool:
        return isinstance(value, FunctionType | type) and value.__module__ == self._home

    def _expression(self, value: Any) -> str:
        """An expression for the value. What it names is defined first."""
        if type(value) is dict:
            pairs = (": ".join(map(self._expression, pair)) for pair in value.items())
            return "".join(["{\n", *(f"    {pair},\n" for pair in pairs), "}"])
        if type(value) in (list, tuple, set, frozenset):
            return f"{type(value).__name__}([{', '.join(map(self._expression, value))}])"
        if isinstance(value, ModuleType) and value.__name__.startswith("torch.ops"):
            return value.__name__  # These look like modules, but cannot be imported.
        if self._is_own(value) and value.__name__ == "<lambda>":
            return self._with_globals(_lambda(value), value)
        if self._is_own(value) or _is_importable(value):
            self._bind(value.__name__, value)
            return str(value.__name__)
        if (text := literal(value)) is None:
            raise _NoSourceError
        return text

    def _with_globals(self, source: str, value: Any) -> str:
        """The source of a function or class, once all that it uses is defined."""
        scope, tree = _scope(value), ast.parse(source)
        bound = self._with_real_defaults_(tree, value)
        source = ast.unparse(tree) if bound else source
        for used in _global_names(source):
            if used in bound:
                continue
            if used in scope:
                self._bind(used, scope[used])
            elif used != value.__name__ and not hasattr(builtins, used):
                raise _NoSourceError
        self._imports += [f"import {name}" for name in _submodules(tree, scope)]
        return source

    def _with_real_defaults_(self, tree: ast.Module, value: Any) -> set[str]:
        """Replace each default's expression by its value, since it may now give another one.

        Returns:
            The names that stand for those values in `tree`.
        """
        names = set()
        for arguments, function in _definitions(tree.body[0], value):
            keywords = function.__kwdefaults__ or {}
            for nodes, values in (
                (arguments.defaults, function.__defaults__ or ()),
                (arguments.kw_defaults, [keywords.get(each.arg) for each in arguments.kwonlyargs]),
            ):
                for index, (node, default) in enumerate(zip(nodes, values, strict=False)):
                    is_plain = node is None or isinstance(node, ast.Constant)
                    if not is_plain and (name := self._name_for(default)):
                        nodes[index] = ast.Name(name)
                        names.add(name)
        return names

    def _name_for(self, default: Any) -> str | None:
        """A new name that is bound to the value, or None if no source gives it."""
        free = (f"default_{number}" for number in itertools.count())
        name, before = next(each for each in free if each not in self._values), dict(self._values)
        try:
            self._bind(name, default)
        except _NoSourceError:
            self._values = before
            return None
        return name


def _definitions(node: ast.AST, value: Any) -> Iterator[tuple[ast.arguments, FunctionType]]:
    """Each function or method that `node` defines, as its parameters' syntax and its object."""
    match node:
        case ast.Expr(ast.Lambda(arguments)) | ast.FunctionDef(args=arguments):
            if isinstance(function := inspect.unwrap(value), FunctionType):
                yield arguments, function
        case ast.ClassDef(body=body):
            for method in (each for each in body if isinstance(each, ast.FunctionDef)):
                yield from _definitions(method, vars(value).get(method.name))


def _submodules(tree: ast.AST, scope: dict[str, Any]) -> Iterator[str]:
    """The submodules that the source uses, such as `xml.dom`. Each needs its own import."""

    def module_at(node: ast.AST) -> str | None:
        if isinstance(node, ast.Name):
            return value.__name__ if isinstance(value := scope.get(node.id), ModuleType) else None
        if isinstance(node, ast.Attribute) and (package := module_at(node.value)):
            name = f"{package}.{node.attr}"
            return name if getattr(sys.modules.get(name), "__spec__", None) else None
        return None

    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    yield from filter(None, map(module_at, attributes))


def _alias(own: str, name: str) -> str:
    return "" if own == name else f" as {name}"


def _is_installed(module: str) -> bool:
    return "site-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


def _is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    found = getattr(sys.modules.get(module or ""), name, None)
    return module != "__main__" and literal(value) is None and found is value


def _source(value: Any) -> str:
    try:
        source = inspect.getsource(value).rstrip()
        if source[0].isspace():  # Dedenting the text would change the strings that span lines.
            block: Any = ast.parse(f"if True:\n{source}").body[0]
            source = ast.unparse(block.body[0])
        compile(source, "<source>", "exec")  # `nonlocal` cannot stand alone.
    except (OSError, TypeError, SyntaxError):
        raise _NoSourceError from None
    return source


def _lambda(function: FunctionType) -> str:
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        raise _NoSourceError from None
    lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
    code = function.__code__
    found = [
        node
        for node in lambdas
        if node.lineno == code.co_firstlineno
        and tuple(argument.arg for argument in node.args.args)
        == code.co_varnames[: code.co_argcount]
    ]
    if len(found) != 1:
        raise _NoSourceError
    return ast.unparse(found[0])


def _scope(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return vars(sys.modules[value.__module__])
    function = inspect.unwrap(value)
    return {**function.__globals__, **inspect.getclosurevars(function).nonlocals}


def _global_names(source: str) -> Iterator[str]:
    tables = [symtable.symtable(source, "<source>", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_referenced() and symbol.is_global():
                yield symbol.get_name()
