"""A draft's findings as terminal text and as a page."""

from __future__ import annotations

import os
import re
import textwrap
from typing import TYPE_CHECKING

from exportkit._templates import filled_template
from exportkit._text import counted

if TYPE_CHECKING:
    from exportkit._draft.result import DraftResult, Finding

_WIDTH = 96
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def headline(result: DraftResult) -> str:
    return counted(len(result.findings), "finding") if result.findings else "no findings"


def outlook(result: DraftResult) -> str:
    """A sentence on whether there is a program, and how far it can be trusted."""
    if result.ok:
        return "The model exports as it is."
    if result.program is None:
        return "Tracing stopped, so there is no program, and later problems may be hidden."
    if result.findings[-1].kind == "untraceable":
        return "The draft program gives the model's result once, but its writes differ."
    return "The draft program checks what it assumed, and refuses other inputs."


def patch_outlook(result: DraftResult, diff: str) -> str:
    if not result.left_out:
        return "With the patch, the model exports."
    remain = counted(len(result.left_out), "problem")
    return f"The patch leaves {remain}." if diff else f"Nothing could be patched, of {remain}."


def result_text(result: DraftResult, diff: str | None) -> str:
    parts = [f"Draft export: {headline(result)}. {outlook(result)}"]
    parts += [f"{number}. {finding}" for number, finding in enumerate(result.findings, 1)]
    if diff is not None:
        reasons = [f"{f.filename}:{f.lineno}: {f.message}" for f in result.left_out]
        lines = [patch_outlook(result, diff), *_wrapped("\n".join(reasons))]
        parts.append(_printable("\n   ".join(lines)))
    return "\n\n".join(parts)


def finding_text(finding: Finding) -> str:
    times = f" ({finding.count} times)" if finding.count > 1 else ""
    title = f"{finding.kind} at {finding.filename}:{finding.lineno}, in {finding.function}{times}"
    body = [f"| {finding.source}"] if finding.source else []
    body += _wrapped(finding.message)
    if finding.shapes:
        body += ["Locals:", *(f"  {name}: {shape}" for name, shape in finding.shapes.items())]
    if finding.stack:
        body += ["Called from:"]
        body += [f"  {f.filename}:{f.lineno}, in {f.function}" for f in reversed(finding.stack)]
    fix = "\n".join(_wrapped(finding.fix)) if finding.kind == "untraceable" else finding.fix
    body += ["Fix:", textwrap.indent(fix, "  ")]
    return _printable(title + "\n" + textwrap.indent("\n".join(body), "   "))


def _printable(text: str) -> str:
    """Escape the control characters of an error's text, so that the terminal does not obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _wrapped(text: str) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [part for line in text.splitlines() for part in wrapper.wrap(line)]


def page(result: DraftResult, diff: str | None) -> str:
    return filled_template(
        __package__,
        "page.html",
        basename=os.path.basename,
        findings=result.findings,
        headline=headline(result),
        outlook=outlook(result),
        diff=diff,
        left_out=result.left_out,
        patch_outlook=patch_outlook(result, diff or ""),
    )
