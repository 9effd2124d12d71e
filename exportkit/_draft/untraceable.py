"""The findings of the kind `untraceable`, and the advice that each one gives."""

from __future__ import annotations

from exportkit._draft.places import CodePlace
from exportkit._draft.result import Finding
from exportkit._errors import UnsupportedError
from exportkit._text import error_summary
from exportkit._torch.tracing.messages import StopCause, stop_cause

SUMMARY_LENGTH = 600
"""The most characters of an error's message that a finding quotes."""

_READS_VALUES = (
    "An op here reads a size from a tensor by itself. Give it the size as an argument, such as "
    "num_classes for one_hot, or move it into a function marked with @torch.library.custom_op."
)
_ADVICE = {
    StopCause.VALUE_LEAVES_TORCH: (
        "Export cannot follow values out of torch. Write this step with torch ops, or move it into "
        "a function marked with @torch.library.custom_op, which export records without looking "
        "inside."
    ),
    StopCause.NO_FAKE_KERNEL: (
        "A custom op needs a fake kernel here. Call it once outside torch.cond and the like, and a "
        "draft will suggest one for torch.library.register_fake."
    ),
    StopCause.NO_REAL_VALUE: (
        "The draft has no real value to go by here: the line is inside torch.cond or a like op, "
        "the op reads values by itself, or the tensors are on the meta device. Use tensor ops such "
        "as torch.where, or state what holds with torch._check."
    ),
    StopCause.BAD_CONTROL_FLOW_BODY: (
        "The functions given to torch.cond and like ops may not branch on values, change their "
        "inputs or return them, and must return tensors of one dtype and rank."
    ),
    StopCause.BAD_OUTPUT_TYPE: (
        "Return only tensors, numbers, and tuples, lists and dicts of them. Register a dataclass "
        "with exportkit.register_dataclass. For a transformers cache, pass use_cache=False."
    ),
    StopCause.OP_READS_VALUES: _READS_VALUES,
    StopCause.MODULE_MOVED: (
        "A module cannot be moved or cast while it is traced. Call .to() on it once, before export."
    ),
    StopCause.LAZY_LAYER: "Call the model once before export, so that lazy layers are built.",
    StopCause.NUMBER_AS_KEY: (
        "A traced number cannot be a key. Index a tensor, or fix it with int()."
    ),
    StopCause.NAN_TESTED: "The value tested here is NaN. Give an example in which it is a number.",
    StopCause.VALUE_FORMATTED: (
        "A traced value cannot be formatted. Skip this if torch.compiler.is_exporting()."
    ),
    StopCause.LEAKED_FAKE_TENSOR: (
        "A tensor reached the graph by a way that export does not record. Write .detach() for "
        ".data, and do not keep tensors from one call to the next outside of buffers."
    ),
    StopCause.FALSE_CHECK: (
        "If the check is the model's, mend it or the example. Otherwise an op broadcasts a size "
        "that follows the data, which export never does: expand the tensor yourself, or index it."
    ),
}
_GENERAL_ADVICE = (
    "Run the model eagerly on the example. If it fails there too, mend the model or the example. "
    "If not, rewrite this line with torch ops, skip it when torch.compiler.is_exporting(), or move "
    "it into a function marked with @torch.library.custom_op."
)


def of_error(error: BaseException, place: CodePlace) -> Finding:
    if isinstance(error, UnsupportedError) and "stand in" in str(error):  # It is from `OpWatch`.
        advice = "Apply the fix in the finding for this op, and draft again."
    else:
        advice = _ADVICE[cause] if (cause := stop_cause(error)) else _GENERAL_ADVICE
    message = f"Tracing stopped at {error_summary(error, SUMMARY_LENGTH)}"
    return place.finding("untraceable", message, advice)


def of_failed_op(error: BaseException, place: CodePlace) -> Finding:
    summary = error_summary(error, SUMMARY_LENGTH)
    message = f"An op fails on the real values of the example, with {summary}"
    advice = (
        "Mend the model or the example until it runs eagerly. If the model catches this error, "
        "test for the case with torch.cond instead: a program cannot catch errors."
    )
    return place.finding("untraceable", message, advice)


def of_unchecked(place: CodePlace) -> Finding:
    message = (
        "An op on this line reads a tensor's values by itself, so a program could not check what "
        "the draft assumed about them."
    )
    return place.finding("untraceable", message, _READS_VALUES)


def of_wrong_result(difference: str, place: CodePlace) -> Finding:
    message = f"The traced program differs from the model on the example: {difference}."
    advice = (
        "Look for code that can tell a traced value from a real one: an `except` around a step "
        "that export cannot trace, isinstance(n, int) or str(n) on a size or an .item(), or a "
        "write through .data or .numpy(). A program cannot assign to a field or an item of an "
        "argument: return the new value, or write the old tensor in place with copy_."
    )
    return place.finding("untraceable", message, advice)


def of_violation(reason: str, place: CodePlace) -> Finding:
    advice = "Draft without dynamic_shapes, then make one dim at a time dynamic with Dim.AUTO."
    return place.finding("untraceable", f"torch refuses the dynamic shapes: {reason}", advice)
