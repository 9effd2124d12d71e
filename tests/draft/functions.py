"""The bodies of functions with nested branches and loops, on two vectors `x` and `y`."""

import itertools
import textwrap

import torch
from hypothesis import strategies as st

VALUES = ["x + y", "x * 0.5", "y.sin()", "-x", "y - 1", "x", "(x * y).tanh()", "y.flip(0)"]
TESTS = [
    *("x.sum() > 0", "y.max() < 1", "not (x > 0).all()", "0 < x.mean() < 1", "x[0] > y[1]"),
    *("x.sum() > 0 and y.sum() > 0", "x.min() > 0 or y.mean() < 0", "(y > 0).sum().item() > 1"),
]
STEPS = ["x = {}", "y = {}", "x = {}", "y += {}", "x = x * 0.5; y = {}", "y = {}  # a comment"]
# A later statement may ignore all that a drawn branch sets. It is then refused in these words.
UNUSED_BRANCH = "compute nothing that is used later"
FORMS = ["if", "else", "elif", "choice", "return", "while", "for", "break", "continue"]


@st.composite
def bodies(draw, most):
    """A body with at least one branch or loop, and at most `most`."""
    left, names = draw(st.integers(1, most)), itertools.count()

    def pick(options):
        return draw(st.sampled_from(options))

    def block(may_return, depth=0):
        lines = [pick(STEPS).format(f"({pick(VALUES)}) * 1")] if depth else []
        while left and (depth == 0 or draw(st.booleans())):
            lines.append(statement(may_return, depth + 1))
        return "\n".join(lines)

    def statement(may_return, depth):
        nonlocal left
        left -= 1
        form, test = pick([f for f in FORMS if may_return or f != "return"]), pick(TESTS)
        i = f"i{next(names)}"

        def inner(may_return=may_return):
            return textwrap.indent(block(may_return, depth), "    ")

        match form:
            case "if" | "else" | "elif":
                others = {"if": [], "else": ["else"], "elif": [f"elif {pick(TESTS)}"]}[form]
                return "\n".join(f"{head}:\n{inner()}" for head in [f"if {test}", *others])
            case "choice":
                return f"x = {pick(VALUES)} if {test} else {pick(VALUES)}"
            case "return":
                return f"if {test}:\n{inner()}\n    return {pick(VALUES)}, y"
            case "while":
                return f"{i} = 0\nwhile ({test}) and {i} < 3:\n{inner(False)}\n    {i} += 1"
            case "for":
                return f"for {i} in range(n):\n    y = y * 0.5 + x[{i}]\n{inner(False)}"
        turns = pick(["range(2)", "(1.0, 2.0)"])
        return (
            f"for {i} in {turns}:\n    x = x - {i}\n    if {test}:\n        {form}\n{inner(False)}"
        )

    return f"n = x.shape[0]\nx, y = x * 1, y * 1\n{block(True)}\nreturn x, y"


def calls(seed, count=12):
    """Arguments of several sizes, signs and scales."""
    generator = torch.Generator().manual_seed(seed)
    for index in range(count):
        noise = torch.randn(3, 2 + index % 5, generator=generator)
        yield noise[0] + noise[2, 0], noise[1] + noise[2, 1]
