"""Reading a contract file: the schema checks its form, and this module that it is consistent."""

from __future__ import annotations

import json
import keyword
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from exportkit._contract import containers
from exportkit._contract.json.schema import damaged, validate
from exportkit._contract.json.write import FORMAT, MAX_BYTES, VERSION
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import (
    FROM_DATA,
    LEAF_KINDS,
    SIZE_FIELDS,
    Alias,
    ContainerNode,
    Dimension,
    ElementLimit,
    Leaf,
    NamedArgument,
    Shorthand,
    Spec,
    SpecNode,
    Stretch,
    TensorLeaf,
    ValueCounter,
    leaves,
    sizes_of,
)
from exportkit._errors import FormatError, UnsupportedError
from exportkit._formats import constants
from exportkit._formats.file_kinds import guess_json, guess_kind, wrong_kind
from exportkit._formats.json_text import require_few_values
from exportkit._symbolic.expressions import Condition, Expr, is_number, is_whole, symbols
from exportkit._symbolic.parse import Parser
from exportkit._text import clipped

# `write_contract` indents its text, so it spends more than 8 bytes on each value.
_MAX_JSON_VALUES = MAX_BYTES // 8


def read_contract(text: str | bytes) -> Spec:
    """Raises `FormatError`, whatever is wrong with the text."""
    try:
        return _ContractReader(_document(text)).spec()
    except UnsupportedError as error:
        raise FormatError(str(error)) from None
    except RecursionError:
        raise damaged("", "it is nested too deeply") from None


def read_shorthands(entries: Iterable[Any]) -> tuple[Shorthand, ...]:
    """The shorthands in a program's note. Raises `FormatError` if they are damaged."""
    return _ContractReader({}).shorthands(entries, "shorthands")


def require_short_paths(arguments: Iterable[NamedArgument]) -> None:
    """A path repeats the keys above it, so a small file could have gigabytes of paths."""

    def length(node: SpecNode | None, own: int) -> int:
        if not isinstance(node, ContainerNode):
            return own
        pairs = zip(node.keys, node.children, strict=True)
        return own + sum(length(child, own + len(node.path_to("", key))) for key, child in pairs)

    trees = ((x.name, tree) for x in arguments for tree in (x.value, *_given(x)))
    if sum(length(tree, len(name)) for name, tree in trees) > MAX_BYTES:
        raise FormatError(
            f"the paths of the inputs and outputs have more than {MAX_BYTES:,} characters in all, "
            "which is the limit; use shorter keys"
        )


def _given(argument: NamedArgument) -> list[SpecNode | None]:
    return [shorthand.given for shorthand in argument.shorthands]


def _document(text: str | bytes) -> dict[str, Any]:
    if isinstance(text, str):
        text = text.encode(errors="surrogatepass")
    if kind := guess_kind(text):
        raise wrong_kind(kind)
    if len(text) > MAX_BYTES:
        raise FormatError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a contract file")
    require_few_values(text, _MAX_JSON_VALUES, "it")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise FormatError(f"it is not a contract file, or is damaged: {error}") from None
    match document:
        case {"format": str(name), "version": int(version)} if name == FORMAT and version > VERSION:
            raise FormatError(
                f"the contract has format version {clipped(str(version))}, but this exportkit "
                f"reads up to {VERSION}; upgrade exportkit"
            )
        case dict() if document.get("format") == FORMAT:
            return document
    raise wrong_kind(guess_json(document))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        _require_distinct((key for key, _ in pairs), "")
    return found


class _ContractReader:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._version = 1 if document.get("version") == 1 else VERSION
        self._counter = ValueCounter()
        self._parser = Parser()
        self._used: set[str] = set()
        self._in_outputs = False

    def spec(self) -> Spec:
        document = self._document
        validate(document, self._version, None, "")
        unproven, mutated = document.get("unproven"), document.get("mutated_inputs")
        spec = Spec(
            arguments=tuple(
                NamedArgument(
                    a["name"],
                    a["keyword"],
                    self._node(a["value"], f"arguments[{i}].value", 0),
                    self.shorthands(a.get("shorthands", ()), f"arguments[{i}].shorthands"),
                )
                for i, a in enumerate(document["arguments"])
            ),
            positional_names=tuple(document.get("positional_names", ())),
            dims=tuple(map(_dim, document.get("dims", ()))),
            conditions=tuple(map(self._condition, document.get("conditions", ()))),
            aliases=tuple(
                Alias(tuple(each["paths"]), each["mutated"]) for each in document.get("aliases", ())
            ),
            strict=document.get("strict", False),
            ignore=frozenset(document.get("ignore", ())),
            values=document.get("values", False),
            elements=tuple(map(self._limit, document.get("elements", ()))),
            safe_conditions=tuple(map(self._condition, document.get("safe_conditions", ()))),
            unproven=None if unproven is None else tuple(unproven),
            assumptions=tuple(map(self._condition, document.get("assumptions", ()))),
            compiler_assumptions=tuple(
                map(self._condition, document.get("compiler_assumptions", ()))
            ),
            outputs=self._outputs(document.get("outputs")),
            mutated_inputs=None if mutated is None else tuple(mutated),
            mutated_state=tuple(document.get("mutated_state", ())),
        )
        outputs = [NamedArgument("output", False, spec.outputs)] if spec.outputs else []
        require_short_paths([*spec.arguments, *outputs])
        _check_arguments(spec)
        _check_dims(spec, self._used)
        _check_elements(spec)
        Plan(spec)  # Raises if the sizes do not determine the dims.
        return spec

    def shorthands(self, entries: Iterable[Any], where: str) -> tuple[Shorthand, ...]:
        found = []
        for index, entry in enumerate(entries):
            validate(entry, self._version, "shorthand", f"{where}[{index}]")
            given = entry["given"] and self._node(entry["given"], f"{where}[{index}].given", 0)
            found.append(Shorthand(given or None, _whole(entry["fill"])))
        return tuple(found)

    def _outputs(self, data: Any) -> SpecNode | None:
        """Read these last, since from here on a size may be `?`."""
        self._counter, self._in_outputs = ValueCounter(), True
        return None if data is None else self._node(data, "outputs", 0)

    def _condition(self, data: dict[str, Any]) -> Condition:
        return Condition(self._expression(data["test"]), data["code"], data.get("reason", ""))

    def _limit(self, data: dict[str, Any]) -> ElementLimit:
        fields = data | {end: self._sizes(data[end]) for end in ("min", "max")}
        if stretch := data.get("stretch"):
            start, stop = int(stretch["start"]), _whole(stretch["stop"])
            fields["stretch"] = Stretch(int(stretch["axis"]), start, stop)
        fields["ignore_index"] = _whole(data.get("ignore_index"))
        return ElementLimit(**fields)

    def _node(self, data: Any, where: str, depth: int) -> SpecNode:
        self._counter.count(depth)
        validate(data, self._version, "kind", where)
        validate(data, self._version, data["kind"], where)
        if data["kind"] in LEAF_KINDS:
            return self._leaf(data, where)
        children = tuple(
            self._node(child, f"{where}.children[{index}]", depth + 1)
            for index, child in enumerate(data["children"])
        )
        return _container(data, children, where)

    def _leaf(self, data: dict[str, Any], where: str) -> Leaf:
        fields = {k: self._sizes(v) if k in SIZE_FIELDS else v for k, v in data.items()}
        if "value" in fields:
            constants.describe(fields["value"])  # Raises if the value is malformed.
            fields["text"] = json.dumps(fields.pop("value"))
        if fields.get("strides") and len(fields["strides"]) != len(fields["shape"]):
            raise damaged(where, "there must be one stride for each axis")
        for size in filter(is_number, (*fields.get("shape", ()), *fields.get("strides", ()))):
            if type(size) is not int or not 0 <= size < 2**63:
                raise damaged(where, f"no tensor has the size or stride {clipped(str(size))}")
        return LEAF_KINDS[fields.pop("kind")](**fields)

    def _sizes(self, data: Any) -> Any:
        if isinstance(data, list):
            return tuple(map(self._sizes, data))
        return None if data is None else self._expression(data)

    def _expression(self, text: str | int) -> Expr:
        if self._in_outputs and text == FROM_DATA:
            return FROM_DATA
        expr = self._parser.parse(text) if isinstance(text, str) else int(text)
        self._used.update(symbols(expr))
        return expr


def _container(data: dict[str, Any], children: tuple[SpecNode, ...], where: str) -> ContainerNode:
    if data["kind"] == "sequence":
        return containers.sequence(data["type"], children)
    keys = tuple(map(constants.decode, data["keys"]))
    if len(keys) != len(children):
        raise damaged(where, "there must be one key for each child")
    _require_distinct(keys, f"{where}.keys")
    if data["kind"] == "mapping":
        return containers.mapping(data["type"], keys, children)
    if data["kind"] == "record":
        names = (key for key in keys if not (isinstance(key, tuple) and len(key) == 1))
        _require_names(map(str, names), f"{where}.keys")
        return containers.record(data["type"], keys, children)
    context = json.dumps(data["context"])
    return ContainerNode("custom", data["type"], keys, children, context, data["attributes"])


def _dim(data: dict[str, Any]) -> Dimension:
    numbers: dict[str, Any] = {key: _whole(data.get(key)) for key in ("min", "max", "example")}
    return Dimension(**data | numbers)


def _whole(number: float | None) -> int | None:
    """JSON Schema takes 2.0 for an integer."""
    return None if number is None else int(number)


def _check_elements(spec: Spec) -> None:
    tensors = dict(leaves(spec.arguments))
    for index, limit in enumerate(spec.elements):
        leaf, where = tensors.get(limit.path), f"elements[{index}]"
        if not (isinstance(leaf, TensorLeaf) and leaf.dtype in INTEGERS):
            raise damaged(where, f"{clipped(limit.path)} is not the path of an integer tensor")
        if limit.stretch and limit.stretch.axis >= len(leaf.shape):
            raise damaged(where, f"{clipped(limit.path)} has no axis {limit.stretch.axis}")
        if not all(end is None or is_whole(end) for end in (limit.min, limit.max)):
            raise damaged(where, "min and max must be whole numbers")


def _check_arguments(spec: Spec) -> None:
    keywords = [argument.keyword for argument in spec.arguments]
    if keywords != sorted(keywords):
        raise damaged("arguments", "a positional argument follows a keyword argument")
    _require_distinct((argument.name for argument in spec.arguments), "arguments")
    _require_distinct((path for path, _ in leaves(spec.arguments)), "arguments")
    _require_distinct(spec.positional_names, "positional_names")
    tensors = {path for path, leaf in leaves(spec.arguments) if isinstance(leaf, TensorLeaf)}
    if unknown := {path for alias in spec.aliases for path in alias.paths} - tensors:
        raise damaged("aliases", f"{clipped(min(unknown))} is not the path of a tensor")
    if unknown := set(spec.mutated_inputs or ()) - tensors:
        raise damaged("mutated_inputs", f"{clipped(min(unknown))} is not the path of a tensor")


def _check_dims(spec: Spec, used: set[str]) -> None:
    names = [dim.name for dim in spec.dims]
    _require_distinct(names, "dims")
    _require_names(names, "dims")
    if unknown := used.difference(names):
        raise damaged("dims", f"{clipped(min(unknown))} is used, but not listed")
    sizes = {size for _, leaf in leaves(spec.arguments) for _, size in sizes_of(leaf)}
    if unused := set(names).difference(*map(symbols, sizes)):
        raise damaged("dims", f"{clipped(min(unused))} is not in the size of any input")


def _require_distinct(items: Iterable[Hashable], where: str) -> None:
    try:
        repeated = [item for item, count in Counter(items).items() if count > 1]
    except TypeError:
        raise damaged(where, "a list or a dict cannot be a key") from None
    if repeated:
        raise damaged(where, f"{clipped(repr(repeated[0]))} is given twice")


def _require_names(names: Iterable[str], where: str) -> None:
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise damaged(where, f"{clipped(repr(name))} is not a Python name")
