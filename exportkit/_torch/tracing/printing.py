"""Writing a symbolic condition as Python source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy

from exportkit._torch import private_names

with private_names():
    from torch.utils._sympy.printers import PythonPrinter


def python_source(expr: sympy.Basic, names: Mapping[sympy.Basic, str]) -> str:
    """Python source for `expr`, in which the parts that are in `names` have those names.

    It has `&`, `|` and `torch.sym_not` where `and`, `or` and `not` would add a guard when traced.
    """
    return str(_Printer(names).doprint(expr))


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[sympy.Basic, str]) -> None:
        super().__init__()
        self.names = names

    def _print(self, expr: Any, **options: Any) -> str:
        if expr in self.names:
            return self.names[expr]
        if isinstance(expr, sympy.Ne) and expr.negated in self.names:
            return f"torch.sym_not({self.names[expr.negated]})"
        if isinstance(expr, sympy.Not):
            return f"torch.sym_not({self._print(expr.args[0])})"
        if isinstance(expr, sympy.And | sympy.Or):
            operator = " & " if isinstance(expr, sympy.And) else " | "
            return operator.join(f"({self._print(part)})" for part in expr.args)
        if isinstance(expr, sympy.Float):
            return repr(float(expr))
        return str(super()._print(expr, **options))
