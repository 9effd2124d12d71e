"""The finding for an error that ends a trace."""

from __future__ import annotations

import re

from exportkit._draft.result import Finding
from exportkit._draft.stack import CodePlace

_LONGEST_SUMMARY = 600

_LEAVES_TORCH = (
    "Export cannot follow values out of torch. Write this step with torch ops, or move it into a "
    "function marked with @torch.library.custom_op, which export records without looking inside."
)
_NO_VALUE = (
    "The draft has no real value to go by here: the line is inside torch.cond or a like op, the "
    "op reads values by itself, or the tensors are on the meta device. Use tensor ops such as "
    "torch.where, or state what holds with torch._check."
)
_READS_VALUES = (
    "An op here reads a size from a tensor by itself. Give it the size as an argument, such as "
    "num_classes for one_hot, or move it into a function marked with @torch.library.custom_op."
)
_NEEDS_KERNEL = (
    "A custom op needs a fake kernel here. Call it once outside torch.cond and the like, and a "
    "draft will suggest one for torch.library.register_fake."
)
_ADVICE = {
    "numpy": _LEAVES_TORCH,
    "data pointer": _LEAVES_TORCH,
    "DataDependentOutputException": _LEAVES_TORCH,
    "DynamicOutputShapeException": _LEAVES_TORCH,
    "no fake impl": _NEEDS_KERNEL,
    "running with fake tensors": _NEEDS_KERNEL,
    "data-dependent": _NO_VALUE,
    "Data-dependent": _NO_VALUE,
    "UncapturedHigherOrderOpError": (
        "The functions given to torch.cond and like ops may not branch on values, change their "
        "inputs or return them, and must return tensors of one dtype and rank."
    ),
    "pytree": (
        "Return only tensors, numbers, and tuples, lists and dicts of them. Register a dataclass "
        "with exportkit.register_dataclass. For a transformers cache, pass use_cache=False."
    ),
    "PendingUnbackedSymbolNotFound": _READS_VALUES,
    "Couldn't swap": (
        "A module cannot be moved or cast while it is traced. Call .to() on it once, before export."
    ),
    "stand in": "Apply the fix in the finding for this op, and draft again.",
    "uninitialized parameter": "Call the model once before export, so that lazy layers are built.",
    "non-nested SymInt": "A traced number cannot be a key. Index a tensor, or fix it with int().",
    "NaN comparison": "The value tested here is NaN. Give an example in which it is a number.",
    "__format__": "A traced value cannot be formatted. Skip this if torch.compiler.is_exporting().",
    "fake tensor in the exported program": (
        "A tensor reached the graph by a way that export does not record. Write .detach() for "
        ".data, and do not keep tensors from one call to the next outside of buffers."
    ),
    "FalseCheckError": (
        "If the check is the model's, mend it or the example. Otherwise an op broadcasts a size "
        "that follows the data, which export never does: expand the tensor yourself, or index it."
    ),
}
_GENERAL_ADVICE = (
    "Run the model eagerly on the example. If it fails there too, mend the model or the example. "
    "If not, rewrite this line with torch ops, skip it when torch.compiler.is_exporting(), or move "
    "it into a function marked with @torch.library.custom_op."
)


def summary(error: BaseException) -> str:
    """The type and the first paragraph: torch goes on with pages of hints for its developers."""
    text = re.split(r"(?<!:)\n\n|\nFor more help|\n +Hint:", str(error).strip())[0]
    if len(text) > _LONGEST_SUMMARY:
        text = text[:_LONGEST_SUMMARY] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def of_error(error: BaseException, site: CodePlace) -> Finding:
    text = f"{type(error).__name__}: {error}"
    advice = next((advice for sign, advice in _ADVICE.items() if sign in text), _GENERAL_ADVICE)
    return site.finding("untraceable", f"Tracing stopped at {summary(error)}", advice)


def of_failed_op(error: BaseException, site: CodePlace) -> Finding:
    message = f"An op fails on the real values of the example, with {summary(error)}"
    advice = (
        "Mend the model or the example until it runs eagerly. If the model catches this error, "
        "test for the case with torch.cond instead: a program cannot catch errors."
    )
    return site.finding("untraceable", message, advice)


def of_unchecked(site: CodePlace) -> Finding:
    message = (
        "An op on this line reads a tensor's values by itself, so a program could not check what "
        "the draft assumed about them."
    )
    return site.finding("untraceable", message, _READS_VALUES)


def of_wrong_result(difference: str, site: CodePlace) -> Finding:
    message = f"The traced program differs from the model on the example: {difference}."
    advice = (
        "Look for code that can tell a traced value from a real one: an `except` around a step "
        "that export cannot trace, isinstance(n, int) or str(n) on a size or an .item(), or a "
        "write through .data or .numpy(). A program cannot assign to a field or an item of an "
        "argument: return the new value, or write the old tensor in place with copy_."
    )
    return site.finding("untraceable", message, advice)


def of_violation(reason: str, site: CodePlace) -> Finding:
    advice = "Draft without dynamic_shapes, then make one dim at a time dynamic with Dim.AUTO."
    return site.finding("untraceable", f"torch refuses the dynamic shapes: {reason}", advice)
