"""From a graph with bodies and writes to *terms*, which have neither.

A term is a tensor or a number at one moment of a call, with the op and the terms that it came from.
Each body is walked in the place of its call. A tensor that is read after something has written to
its memory becomes an `either` term, each of whose elements comes from one of its `parts`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from exportkit._contract.limits import ops
from exportkit._contract.limits.graph import (
    BodyArgument,
    GraphCall,
    OpGraph,
    ProgramGraph,
    RecordedSize,
    Variable,
)
from exportkit._contract.limits.lookups import ASSERTS_OF_ONE_HOT, INDEXING_OPS
from exportkit._contract.limits.mutations import bases_of, written_by
from exportkit._contract.limits.unguarded.operands import UNGUARDED_OPS
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Expr, apply, substitute, symbols
from exportkit._symbolic.parse import parse
from exportkit._torch.higher_order import CONVENTIONS, WRITE_NO_OPERAND, Convention
from exportkit._torch.spellings import ONE_HOT_MESSAGE


class Term:
    """A tensor or a number.

    Attributes:
        op: The name of an ATen op, or `input`, `stored`, `either` or `unknown`.
        arguments: The op's arguments, with terms for its variables.
        result: Which of the op's results this is.
        bases: The terms of which it may be a view, as far as that is known.
    """

    bases: Sequence[Term] = ()

    def __init__(
        self,
        op: str,
        arguments: Mapping[Any, Any],
        kind: tuple[str, bool],
        sizes: Callable[[], tuple[Expr, ...] | Expr | None],
        result: int = 0,
    ) -> None:
        self.op, self.arguments, self.result = op, arguments, result
        self.dtype, self.is_tensor = kind
        self._sizes = sizes

    @cached_property
    def recorded(self) -> tuple[Expr, ...] | Expr | None:
        """The shape of a tensor, or the value of a number. Few terms are ever asked for it."""
        return self._sizes()

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.recorded if isinstance(self.recorded, tuple) else ()

    @property
    def number(self) -> Expr | None:
        return None if isinstance(self.recorded, tuple) else self.recorded

    def operands(self) -> list[Term]:
        return list(terms_in(self.arguments.values()))

    def compute_as(self, operator: str) -> None:
        """Take the value of a test from its operands, as a call does.

        torch records that `n > 0` is always true, since it traces as if `n` were at least 2.
        """
        recorded = self._sizes

        def test() -> tuple[Expr, ...] | Expr | None:
            numbers = [getattr(each, "number", each) for each in self.arguments.values()]
            return recorded() if None in numbers else apply(operator, *numbers)

        self._sizes = test

    def with_op(self, op: str, *parts: Term) -> Term:
        """A term of the same type that comes from `parts`."""
        return Term(op, {"parts": list(parts)}, (self.dtype, self.is_tensor), self._sizes)


def terms_in(arguments: Iterable[Any]) -> Iterator[Term]:
    for argument in arguments:
        if isinstance(argument, Term):
            yield argument
        elif isinstance(argument, list):
            yield from terms_in(argument)


def sweep(
    start: Term,
    known: dict[Term, Any],
    operands: Callable[[Term], Iterable[Term]],
    compute: Callable[[Term], Any],
) -> Any:
    """`compute(start)`, after the same for its operands. Results are kept in `known`.

    It does not recurse, since a chain of terms may be as long as the graph.
    """
    pending = [start]
    while pending:
        term = pending.pop()
        if term in known:
            continue
        if missing := [operand for operand in operands(term) if operand not in known]:
            pending += [term, *missing]
        else:
            known[term] = compute(term)
    return known[start]


def is_from_data(expr: Expr | None) -> bool:
    """Whether a size has a symbol that the sizes of the inputs do not determine."""
    return any(name.startswith("?") for name in symbols(expr))


@dataclass(frozen=True)
class Reach:
    """When the calls of a graph run.

    Attributes:
        when: They do not run unless these conditions on sizes hold.
        surely: They do run whenever those conditions hold.
        followed: Whether we know how the op that calls this graph treats it.
    """

    when: tuple[Expr, ...] = ()
    surely: bool = True
    followed: bool = True


@dataclass(frozen=True)
class IndexingCall:
    """A call of an op that may index or is unguarded, with terms for its variables."""

    op: str
    arguments: Mapping[Any, Any]
    reach: Reach
    node: Any
    origin: Callable[[], tuple[str, str]]


class Flow:
    """Walks a program once.

    Args:
        dims: What each of torch's symbols is in terms of the contract's dims. Any other symbol gets
            a name that starts with `?`.

    Attributes:
        indexing: The calls that may index, in the order in which they run.
        unguarded: The calls whose operands must agree in sizes that torch has no guard for.
        terms: The results of all calls.
        mutated: The variables of the inputs and stored tensors that a call is known to write.
    """

    def __init__(self, program: ProgramGraph, dims: Mapping[str, Expr]) -> None:
        self.indexing: list[IndexingCall] = []
        self.unguarded: list[IndexingCall] = []
        self.terms: list[Term] = []
        self._memory = _Writes()
        self._written: list[Term] = []
        self._comparisons: dict[Term, IndexingCall] = {}
        visit = _Visit(program.graph, _reader(dims, "?"), Reach(), dims)
        stored = []
        for variable in filter(None, program.graph.inputs):
            if (tensor := program.stored.get(variable)) is not None:
                stored.append(visit.define(variable, "stored", {"tensor": tensor}))
                self._memory.join(stored[-1], tensor.memory)
                if tensor.name in program.updated:
                    self._memory.write(stored[-1], stored[-1].with_op("unknown"))
            elif variable in program.paths:
                visit.define(variable, "input", {"path": program.paths[variable]})
            else:
                visit.define(variable, "unknown", {})
        given = dict(visit.terms)
        self._walk(visit)
        reached: dict[Term, None] = {}
        for term in self._written:
            sweep(term, reached, lambda view: view.bases, lambda view: None)
        self.mutated = {variable for variable, term in given.items() if term in reached}
        for term in stored:
            # What one call of the program writes, the next one reads from its start.
            if self._memory.latest(term) is not None:
                term.op = "unknown"

    def _walk(self, visit: _Visit) -> list[Any]:
        """Walk the calls of a graph, and return its outputs."""
        for call in visit.graph.calls:
            arguments = {key: self._read(visit, each) for key, each in call.arguments.items()}
            if any(isinstance(each, BodyArgument) for each in _flat(arguments.values())):
                self._call_bodies(visit, call, arguments)
            else:
                self._call_op(visit, call, arguments)
        return [self._read(visit, output) for output in visit.graph.outputs]

    def _read(self, visit: _Visit, argument: Any) -> Any:
        if isinstance(argument, Variable):
            term = visit.terms.get(argument) or visit.define(argument, "unknown", {})
            return self._memory.now(term)
        if isinstance(argument, list):
            return [self._read(visit, each) for each in argument]
        return argument

    def _call_op(self, visit: _Visit, call: GraphCall, arguments: dict[Any, Any]) -> None:
        op, writes, is_new = ops.classified(call.target)
        if call.target in ops.ON_NUMBERS:
            arguments = dict(zip(("self", "other"), arguments.values(), strict=False))
        indexing = None
        if op in INDEXING_OPS or op in UNGUARDED_OPS:
            origin = partial(visit.graph.origin, call)
            noted = IndexingCall(op, arguments, visit.reach, call.node, origin)
            indexing = noted if op in INDEXING_OPS else None
            self.unguarded += [noted] * (op in UNGUARDED_OPS)
        self._written += terms_in(written_by(call, arguments))
        operands = list(terms_in(arguments.values()))
        written = [each for each in terms_in(_written(writes, call, arguments)) if each.is_tensor]
        if (written and writes != "first") or not all(operand.dtype for operand in operands):
            op = "unknown"
        results = [
            visit.define(variable, *_in_plain_form(op, arguments), index)
            for index, variable in enumerate(call.results)
            if variable is not None
        ]
        if call.target in ops.TESTS_OF_NUMBERS and results and results[0].dtype == "bool":
            results[0].compute_as(ops.TESTS_OF_NUMBERS[call.target])
        self.terms += results
        self._note_indexing(indexing, arguments, results)
        shared = [] if is_new else [arguments["self"]] if op in ops.VIEWS else operands
        keeps_dtype = op not in ("reinterpret", "unknown")
        for term in results:
            if not is_new:
                term.bases = bases_of(term, op, arguments, operands)
            for operand in (*written, *shared) if term.is_tensor else ():
                if operand.is_tensor and not (keeps_dtype and operand.dtype != term.dtype):
                    self._memory.join(term, operand)
        for target in written:
            is_result = writes == "first" and len(results) == len(written) == 1
            self._memory.write(target, results[0] if is_result else target.with_op("unknown"))

    def _note_indexing(
        self, call: IndexingCall | None, arguments: dict[Any, Any], results: list[Term]
    ) -> None:
        """A comparison counts only once an assertion of `one_hot` is seen to rest on it."""
        if call is not None and call.op in ASSERTS_OF_ONE_HOT:
            self._comparisons.update(dict.fromkeys(results, call))
        elif call is not None:
            self.indexing.append(call)
        elif str(arguments.get("assert_msg")).startswith(ONE_HOT_MESSAGE):
            test = arguments.get("self")
            while isinstance(test, Term) and test not in self._comparisons:
                test = test.arguments.get("self")
            self.indexing += [self._comparisons[test]] if test else []

    def _call_bodies(self, visit: _Visit, call: GraphCall, arguments: dict[Any, Any]) -> None:
        name = call.target.removeprefix("higher_order.")
        args = [each for key, each in arguments.items() if isinstance(key, int)]
        bodies = [
            each.graph for each in _flat(arguments.values()) if isinstance(each, BodyArgument)
        ]
        convention = CONVENTIONS.get(name)
        operands = [] if convention is None else _operands(convention, args)
        outputs: list[list[Any]] = []
        if convention is None or any(len(body.inputs) != len(operands) for body in bodies):
            for body in bodies:
                unfollowed = replace(visit.reach, surely=False, followed=False)
                self._walk(visit.inside(body, [], unfollowed))
            self._forget([] if name in WRITE_NO_OPERAND else terms_in(arguments.values()))
        elif convention.loop:
            outputs = self._loop(visit, convention, args, bodies)
        else:
            for body, reach in zip(bodies, _reaches(visit.reach, name, args, bodies), strict=True):
                is_shared = name == "invoke_subgraph"
                outputs.append(self._walk(visit.inside(body, operands, reach, is_shared)))
        self._define_results(visit, call, outputs, list(terms_in(arguments.values())))

    def _forget(self, terms: Iterable[Term]) -> None:
        """Record that these may have been written with anything."""
        for term in terms:
            if term.is_tensor:
                self._memory.write(term, term.with_op("unknown"))

    def _define_results(
        self, visit: _Visit, call: GraphCall, outputs: list[list[Any]], operands: list[Term]
    ) -> None:
        """`outputs` has those of each body that the call may return, or nothing if not known."""
        runs_once = call.target.removeprefix("higher_order.") != "map_impl" and len(outputs) == 1
        for index, variable in enumerate(call.results):
            if variable is None:
                continue
            parts = [each[index] for each in outputs if len(each) == len(call.results)]
            if parts and len(parts) == len(outputs) == len(list(terms_in(parts))):
                term = visit.define(variable, "either", {"parts": parts})
                term.bases = parts
                if runs_once and parts[0].recorded == term.recorded:
                    visit.terms[variable] = parts[0]
            else:
                term = visit.define(variable, "unknown", {"parts": operands})
                parts = [each for each in operands if each.dtype == term.dtype]
            self._memory.join(term, *(part for part in parts if part.is_tensor))

    def _loop(
        self, visit: _Visit, convention: Convention, args: list[Any], bodies: list[OpGraph]
    ) -> list[list[Any]]:
        """Walk the bodies of a loop for any one round. What it carries may hold anything."""
        operands = _operands(convention, args)
        carried = len(args[convention.operands.start]) if convention.carries else 0
        sliced = [] if convention.sliced is None else args[convention.sliced]
        carried *= 2 if convention.pairs else 1
        start, tensors = len(self.indexing), list(terms_in(operands))
        before = list(map(self._memory.latest, tensors))

        def walk(body: OpGraph) -> list[Any]:
            inner = visit.inside(body, [], replace(visit.reach, surely=False))
            for index, (variable, given) in enumerate(zip(body.inputs, operands, strict=True)):
                if variable is None or not isinstance(given, Term):
                    continue
                now = self._memory.now(given)
                if index < carried or given in sliced:
                    op = "unknown" if index < carried else "either"
                    term = inner.define(variable, op, {"parts": [now]})
                    term.bases = [given]
                    self._memory.join(term, given)
                else:
                    inner.terms[variable] = now
            return self._walk(inner)

        outputs = list(map(walk, bodies))
        if before != list(map(self._memory.latest, tensors)):  # A round sees the last one's writes.
            del self.indexing[start:]
            self._forget(tensors)
            outputs = list(map(walk, bodies))
        return [] if convention.carries else outputs


class _Visit:
    """One walk of one graph, with the term of each variable so far."""

    def __init__(
        self,
        graph: OpGraph,
        read: Callable[[RecordedSize], Expr],
        reach: Reach,
        dims: Mapping[str, Expr],
    ) -> None:
        self.graph, self.reach = graph, reach
        self.terms: dict[Variable, Term] = {}
        self._read, self._dims = read, dims

    def define(
        self, variable: Variable, op: str, arguments: Mapping[Any, Any], result: int = 0
    ) -> Term:
        kind, sizes = self.graph.kind(variable), partial(self._sizes, variable)
        self.terms[variable] = Term(op, arguments, kind, sizes, result)
        return self.terms[variable]

    def inside(
        self, body: OpGraph, operands: Sequence[Any], reach: Reach, is_shared: bool = False
    ) -> _Visit:
        """The visit of a body.

        A body that several calls share records the sizes of only one of them. For any other call,
        its sizes count as unknown.
        """
        visit = _Visit(body, self._read, reach, self._dims)
        pairs = zip(body.inputs, operands, strict=False)
        visit.terms = {key: term for key, term in pairs if key and isinstance(term, Term)}
        if is_shared:
            own = f"?{id(visit)}:"
            visit._read = _reader(self._dims, own)
            if any(visit._sizes(key) != term.recorded for key, term in visit.terms.items()):
                visit._dims, visit._read = {}, _reader({}, own)
        return visit

    def _sizes(self, variable: Variable) -> tuple[Expr, ...] | Expr | None:
        sizes = self.graph.sizes(variable)
        if sizes is None:
            return None
        return self._read(sizes) if isinstance(sizes, int | str) else tuple(map(self._read, sizes))


class _Writes:
    """Which terms may share memory, and what has been written there so far."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._written: dict[Hashable, Term] = {}
        # A term -> the writes that it has taken in, and what it is after them.
        self._seen: dict[Term, tuple[Term | None, Term]] = {}

    def join(self, term: Term, *others: Hashable) -> None:
        """Record that a term which has just been made may share memory with others."""
        for other in others:
            root, other_root = self._root(term), self._root(other)
            if root != other_root:
                self._parents[root] = other_root
                if root in self._written:
                    self._add(other_root, self._written.pop(root))
        self._seen[term] = self.latest(term), term

    def write(self, target: Term, new: Term) -> None:
        self._add(self._root(target), new)
        self._seen[new] = self.latest(target), new

    def latest(self, term: Term) -> Term | None:
        """A term with all the values that were written to this one's memory, if there are any."""
        return self._written.get(self._root(term)) if self._written else None

    def now(self, term: Term) -> Term:
        """The term as the writes since it was made have left it."""
        written = self.latest(term)
        if written is None:
            return term
        if self._seen.get(term, (None,))[0] is not written:
            changed = term.with_op("either", term, written)
            changed.bases = [term]
            self.join(changed, term)
            self._seen[term] = written, changed
        return self._seen[term][1]

    def _add(self, root: Hashable, new: Term) -> None:
        old = self._written.get(root)
        self._written[root] = new if old is None else new.with_op("either", old, new)

    def _root(self, key: Hashable) -> Hashable:
        while key in self._parents:
            parent = self._parents[key]
            self._parents[key] = self._parents.get(parent, parent)
            key = self._parents[key]
        return key


def _reader(dims: Mapping[str, Expr], prefix: str) -> Callable[[RecordedSize], Expr]:
    @cache
    def read(size: RecordedSize) -> Expr:
        if isinstance(size, int):
            return size
        try:
            expr = parse(size)
            return substitute(expr, {name: dims.get(name, prefix + name) for name in symbols(expr)})
        except (UnsupportedError, ArithmeticError):
            return prefix + size

    return read


def _in_plain_form(op: str, arguments: dict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    """`x[mask] = 0` is a `masked_fill`, for which there is a finer rule."""
    match op, arguments:
        case "index_put", {
            "self": Term() as own,
            "indices": [Term() as mask],
            "values": Term() as x,
        }:
            is_fill = mask.dtype == "bool" and mask.shape == own.shape and not x.shape
            if is_fill and not arguments.get("accumulate"):
                return "masked_fill", {"self": own, "mask": mask, "value": x}
    return op, arguments


def _written(writes: str, call: GraphCall, arguments: dict[Any, Any]) -> Iterable[Any]:
    if writes == "keywords":
        return map(arguments.get, call.keywords)
    if writes == "first":
        return [arguments.get("self", next(iter(arguments.values()), None))]
    return arguments.values() if writes == "all" else ()


def _flat(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flat(argument) if isinstance(argument, list) else (argument,)


def _operands(convention: Convention, args: list[Any]) -> list[Any]:
    groups = args[convention.operands]
    return list(_flat([groups[0], *groups] if convention.pairs else groups))


def _reaches(outer: Reach, name: str, args: list[Any], bodies: list[OpGraph]) -> list[Reach]:
    """When each body of a call that is no loop runs."""
    test = args[0].number if name == "cond" and isinstance(args[0], Term) else None
    if test is not None and not is_from_data(test):
        return [replace(outer, when=(*outer.when, each)) for each in (test, apply("not", test))]
    surely = outer.surely and CONVENTIONS[name].always_runs
    return [replace(outer, surely=surely)] * len(bodies)
