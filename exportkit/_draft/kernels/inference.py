"""Writing the source of a fake kernel from samples of the real one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from exportkit._draft.kernels.formulas import formula
from exportkit._draft.kernels.samples import Metadata, Sample
from exportkit._draft.rewrite.snippet import tuple_of

_DYNAMIC_SIZE = "ctx.new_dynamic_size()"

Sizes = tuple[str | None, ...]
"""The formula for each size of one result, or None where no formula fits the samples."""


@dataclass(frozen=True)
class Rule:
    """The sizes of an op's results, for one kind of call.

    Attributes:
        samples: The calls that the rule explains. Their inputs have the same ranks and options.
        sizes: The formulas for each result.
        numbers: Conditions such as `dim == 1`, for the number arguments whose other values the
            rule is not known to cover.
    """

    samples: Sequence[Sample]
    sizes: tuple[Sizes, ...]
    numbers: tuple[str, ...]

    @property
    def unknowns(self) -> int:
        return sum(sizes.count(None) for sizes in self.sizes)


def rules(samples: Sequence[Sample]) -> list[Rule]:
    return [rule for group in _grouped(samples, lambda s: s.input_form) for rule in _rules(group)]


def _rules(samples: Sequence[Sample]) -> list[Rule]:
    """One rule for all values of the number arguments, or one for each if that fits more sizes."""
    usable = [s for s in samples if s.varied != "numbers"]
    special = [_rule(group, _numbers(group[0])) for group in _grouped(usable, _numbers)]
    if len({s.result_form for s in samples}) == 1:
        never_varied = [n for n in _numbers(samples[0]) if all(n in _numbers(s) for s in samples)]
        general = _rule(samples, tuple(never_varied))
        if general.unknowns <= min(rule.unknowns for rule in special):
            return [general]
    return special


def _numbers(sample: Sample) -> tuple[str, ...]:
    """For each number argument, a condition that it has the value that it has in this sample."""
    return tuple(
        f"{name} == {value}" if abs(value) < float("inf") else f"str({name}) == '{value}'"
        for name, value in sample.numbers.items()
    )


def _grouped(samples: Iterable[Sample], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    return list(groups.values())


def _rule(samples: Sequence[Sample], numbers: tuple[str, ...]) -> Rule:
    samples = [s for s in samples if s.result_form == samples[0].result_form]
    sizes = []
    for results in zip(*(s.results for s in samples), strict=True):
        if isinstance(results[0], Metadata):
            sizes.append(_fit([result.shape for result in results], samples))
        else:
            sizes.append(_fit([(n,) for n in results], samples) if type(results[0]) is int else ())
    return Rule(samples, tuple(sizes), numbers)


def _fit(shapes: Sequence[tuple[int, ...]], samples: Sequence[Sample]) -> Sizes:
    rows = [sample.sizes() for sample in samples]
    probed = any(sample.varied for sample in samples)
    fitted = []
    for axis, target in enumerate(zip(*shapes, strict=True)):
        same_axis_first = sorted(rows[0], key=lambda name: not name.endswith(f".shape[{axis}]"))
        known = {name: [row[name] for row in rows] for name in same_axis_first}
        fitted.append(formula(target, known, probed=probed))
    return tuple(fitted)


def kernel_source(decorator: str, parameters: str, samples: Sequence[Sample]) -> str:
    """A fake kernel that handles calls like the samples, and raises on any other."""
    cases = dict.fromkeys(_case(rule) for rule in rules(samples))
    body = []
    if any(_DYNAMIC_SIZE in result for _, result in cases):
        body += ["ctx = torch.library.get_ctx()"]
    if len(cases) == 1 and not next(iter(cases))[0]:
        body += [f"return {result}" for _, result in cases]
    else:
        for conditions, result in sorted(cases, key=lambda case: -len(case[0])):
            body += [f"if {' and '.join(conditions) or True}:", f"    return {result}"]
        body += ['raise NotImplementedError("add a case for these arguments")']
    head = [decorator, f"def _({parameters}):"]
    return "\n".join([*head, *(f"    {line}" for line in body)])


def _case(rule: Rule) -> tuple[tuple[str, ...], str]:
    """The conditions of one `if` in the kernel, and the source of what it returns."""
    first = rule.samples[0]
    results = [_result(rule, index) for index in range(len(first.results))]
    any_rank = all(result.startswith(("torch.empty_like(", "None")) for result in results)
    conditions = first.options + (() if any_rank else first.ranks) + rule.numbers
    return conditions, first.template.format(*results)


def _result(rule: Rule, index: int) -> str:
    sizes = [size or _DYNAMIC_SIZE for size in rule.sizes[index]]
    first = rule.samples[0].results[index]
    if not isinstance(first, Metadata):
        return sizes[0] if sizes else repr(first)
    if first.alias:
        strides = _fit([s.results[index].strides for s in rule.samples], rule.samples)
        steps = [text or str(seen) for text, seen in zip(strides, first.strides, strict=True)]
        return f"{first.alias}.as_strided({tuple_of(sizes)}, {tuple_of(steps)})"
    return _new_tensor(rule.samples, index, sizes)


def _new_tensor(samples: Sequence[Sample], index: int, sizes: Sequence[str]) -> str:
    first = samples[0].results[index]

    def matching(attribute: str) -> list[str]:
        """The inputs that always agree with the result on an attribute."""
        return [
            name
            for name in samples[0].tensors
            if all(
                getattr(s.tensors[name], attribute) == getattr(s.results[index], attribute)
                for s in samples
            )
        ]

    def dtype_unless_from(base: str) -> str:
        return "" if base in matching("dtype") else f", dtype={dtype}"

    dtype = next((f"{name}.dtype" for name in matching("dtype")), str(first.dtype))
    bases = sorted(matching("device"), key=lambda name: name not in matching("dtype"))
    for base in bases:
        if base in matching("shape") and base in matching("order"):
            return f"torch.empty_like({base}{dtype_unless_from(base)})"
    if bases and list(first.order) == sorted(first.order):
        return f"{bases[0]}.new_empty({tuple_of(sizes)}{dtype_unless_from(bases[0])})"
    device = f"{bases[0]}.device" if bases else f'"{first.device}"'
    return f"torch.empty_permuted({tuple_of(sizes)}, {first.order}, dtype={dtype}, device={device})"
