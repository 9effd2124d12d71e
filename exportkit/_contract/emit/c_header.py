"""The check as one header for C and C++, generated from the plan as the Python check is.

Text from the model reaches the source only inside escaped string literals.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from importlib import resources
from string import Template

from exportkit._contract import steps
from exportkit._contract.elements import describe_limit
from exportkit._contract.emit import omissions
from exportkit._contract.emit.c_expressions import CExpressions, literal
from exportkit._contract.limits.ops import INTEGERS
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ElementLimit, NumberLeaf, TensorLeaf, sizes_of
from exportkit._contract.text import describe
from exportkit._errors import UnsupportedError
from exportkit._symbolic.expressions import Condition, Expr, render, symbols
from exportkit._symbolic.intervals import describe_range
from exportkit._symbolic.solve import SIZE, Polynomial
from exportkit._text import because, octal_escaped

# DLPack's code for the kind of number, and its bits.
_DTYPES = {name: (int(name[0] == "u"), int(name.partition("int")[2])) for name in INTEGERS}
_DTYPES |= {f"float{bits}": (2, bits) for bits in (16, 32, 64)}
_DTYPES |= {"bfloat16": (4, 16), "complex64": (5, 64), "complex128": (5, 128), "bool": (6, 8)}
_DEVICES = {"cpu": 1, "cuda": 2, "mps": 8, "xpu": 14}


def emit_c(plan: Plan) -> omissions.Emitted:
    writer = _HeaderWriter(plan)
    for step in plan.enforced_steps():
        writer.write(step)
    body = "".join(f"  {line}\n" for line in writer.lines)
    # `/` is escaped too, so that no name can end the comment.
    inputs = (f"{path}: {describe(plan.leaves[path])}" for path in writer.slots)
    listing = "".join(f" *   {i}  {octal_escaped(x, '/')}\n" for i, x in enumerate(inputs))
    template = Template(resources.files(__package__).joinpath("check.h.in").read_text("utf-8"))
    digest = hashlib.sha256((listing + body).encode()).hexdigest()[:16].upper()
    text = template.substitute(digest=digest, inputs=listing, count=len(writer.slots), body=body)
    return omissions.Emitted(text, list(_omitted(plan, writer)))


def _omitted(plan: Plan, writer: _HeaderWriter) -> Iterator[str]:
    yield from omissions.aliases(plan)
    yield from (x for x in omissions.other_inputs(plan) if not x.startswith(writer.described))
    if not plan.spec.values:
        for limit in plan.spec.elements:
            yield f"{omissions.element(limit)}; --values checks it"
        yield from (f"{render(x.expr)}; --values checks it" for x in plan.spec.safe_conditions)


class _HeaderWriter:
    """Each step becomes a line that refuses, or that gives a dim its variable."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        paths = [
            x for x, leaf in plan.leaves.items() if isinstance(leaf, TensorLeaf) or sizes_of(leaf)
        ]
        self.slots = {path: slot for slot, path in enumerate(paths)}
        self.described = tuple(f"the input {path} is " for path in paths)
        self.lines: list[str] = []
        self._c = CExpressions()

    def write(self, step: steps.CheckStep) -> None:
        match step:
            case steps.HasKind(path, NumberLeaf()) if path in self.slots:
                self._refuse_if(
                    f"!ek_is_number({self._at(path)})",
                    f"{path}: must be an int64 scalar on the CPU",
                )
            case steps.HasAttribute():
                self._attribute(step)
            case steps.HasRank(path, rank):
                ndim = f"{self._at(path)}->ndim"
                self._refuse_if(
                    f"{ndim} != {rank}", f"{path}: has ", ndim, f" axes, but must have {rank}"
                )
                self._refuse_if(f"!ek_has_shape({self._at(path)})", f"{path}: has a negative size")
            case steps.ReadDim():
                self._read_dim(step)
            case steps.HasSizes(_, sites):
                for site in sites:
                    self._site(site)
            case Condition(expr, _, reason):
                message = f"the program needs {render(expr)}{because(reason)}"
                self._refuse_if(f"!{self._c.test(expr)} || undefined", message)
            case steps.HasStrides():
                self._strides(step)
            case steps.HasElements(limits):
                for limit in limits:
                    self._elements(limit)

    def _at(self, path: str) -> str:
        return f"inputs[{self.slots[path]}]"

    def _refuse_if(self, test: str, before: str, number: str = "", after: str = "") -> None:
        texts = (f'"{octal_escaped(text)}"' for text in (before, after))
        call = (
            "ek_refuse_number(reason, size, {}, {number}, {})"
            if number
            else "ek_refuse(reason, size, {})"
        )
        self.lines.append(f"if ({test})\n    return {call.format(*texts, number=number)};")

    def _attribute(self, step: steps.HasAttribute) -> None:
        tensor, (kind, _, index) = self._at(step.path), step.value.partition(":")
        if step.name == "dtype" and kind in _DTYPES:
            test = "!ek_has_dtype({}, {}, {})".format(tensor, *_DTYPES[kind])
        elif step.name == "device" and kind in _DEVICES:
            test = f"(int){tensor}->device.device_type != {_DEVICES[kind]}"
            test += (
                f" || {tensor}->device.device_id != {int(index)}" if index and kind != "cpu" else ""
            )
        elif step.value == "strided":
            return
        else:
            raise UnsupportedError(
                f"{step.path} has the {step.name} {step.value}, which C cannot check"
            )
        self._refuse_if(test, f"{step.path}: its {step.name} must be {step.value}")

    def _size_at(self, site: steps.Site) -> str:
        tensor = self._at(site.path)
        return f"ek_element({tensor}, 0)" if site.axis is None else f"{tensor}->shape[{site.axis}]"

    def _read_dim(self, step: steps.ReadDim) -> None:
        site, solution = step.sources[0].site, step.sources[0].solution
        self._c.names[SIZE] = size = self._size_at(site)
        self._c.names[step.dim] = variable = f"d{len(self._c.names) - 1}"
        if isinstance(solution, Polynomial):  # Find the least value whose formula reaches the size.
            self.lines += [
                f"int64_t {variable} = 0;",
                "for (int64_t step = INT64_C(1) << 62; step; step /= 2, undefined = 0) {",
                f"  {variable} += step - 1;",
                f"  {variable} += {self._c.whole(site.size)} < {size} && !undefined",
                "      ? 1 : 1 - step;",
                "}",
            ]
        else:
            self.lines.append(f"const int64_t {variable} = {self._c.whole(solution)};")
        self.lines.append(f"(void){variable};")
        ends = zip("<>", step.limits, strict=True)
        outside = [f"{variable} {sign} {literal(int(x))}" for sign, x in ends if abs(x) < math.inf]
        rule = f"{step.dim} must be {describe_range(step.limits)}"
        rule = rule if site.size == step.dim else f"it must be {render(site.size)}, and {rule}"
        self._refuse_if(" || ".join(["undefined", *outside]), _subject(site), size, f", but {rule}")

    def _site(self, site: steps.Site) -> None:
        sources = [self._plan.sources[dim][0].site for dim in symbols(site.size)]
        if not (isinstance(site.size, str) and sources == [site]):
            size = self._size_at(site)
            origin = "".join(f" (from {each})" for each in sources[:1] if each != site)
            test = f"{size} != {self._c.whole(site.size)} || undefined"
            self._refuse_if(
                test, _subject(site), size, f", but must be {render(site.size)}{origin}"
            )

    def _strides(self, step: steps.HasStrides) -> None:
        for axis, stride in enumerate(step.strides):
            if stride is not None:
                test = f"!ek_has_stride({self._at(step.path)}, {axis}, {self._c.whole(stride)})"
                message = f"{step.path}: the stride of axis {axis} must be {render(stride)}"
                self._refuse_if(f"{test} || undefined", message)

    def _elements(self, limit: ElementLimit) -> None:
        def end(expr: Expr | None, otherwise: str) -> str:
            return otherwise if expr is None else self._c.whole(expr)

        tensor, ignored = self._at(limit.path), limit.ignore_index
        axis, start, stop = limit.stretch or (-1, 0, None)
        arguments = [tensor, end(limit.min, "INT64_MIN"), end(limit.max, "INT64_MAX")]
        arguments += [str(int(ignored is not None)), literal(ignored or 0), str(int(limit.offsets))]
        arguments += [str(axis), literal(start), end(stop, "INT64_MAX")]
        self._refuse_if(
            f"!ek_is_readable({tensor})", f"{limit.path}: its elements cannot be read on the CPU"
        )
        where, allowed = describe_limit(limit)
        test = f"!ek_all_within({', '.join(arguments)}, &bad) || undefined"
        self._refuse_if(test, f"{where}: an element is ", "bad", f", but must be {allowed}")


def _subject(site: steps.Site) -> str:
    return f"{site.path}: is " if site.axis is None else f"{site.path}: axis {site.axis} is "
