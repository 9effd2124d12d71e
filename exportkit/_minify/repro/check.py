"""Running a repro script once, to see that it fails as the search did."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from exportkit._minify.predicates.api import DiffersFromEager, RaisesSameError
from exportkit._text import clipped

REPRODUCED = "The failure is reproduced."
COMPARING = "Comparing with eager mode."

_LATER_ERROR = "During handling of the above exception"
_FRAMES = re.compile(r"Traceback \(most recent call last\):\n(?:  .*\n)+")
# A traceback puts the module before the name of an exception's class.
_MODULE = re.compile(r"^(?:[\w<>]+\.)+(?=\w+(?::|$))", re.MULTILINE)


def problem_with(script: Path, fails: Callable[..., object], seconds: float) -> str | None:
    """Why the script does not show the failure, in a new process and from another folder."""
    with tempfile.TemporaryDirectory() as elsewhere:
        try:
            done = subprocess.run(
                [sys.executable, "-X", "utf8", str(script.resolve())],
                cwd=elsewhere,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"it did not end within {seconds:.0f} seconds"
        except OSError as error:
            return f"it could not be started: {error}"
    if done.returncode == 0:
        return "it passes in a new process, so the failure needs something that this one has set"
    errors = _errors_in(done.stderr)
    if isinstance(fails, RaisesSameError):
        is_same = any(map(fails.is_described_by, errors))
    elif isinstance(fails, DiffersFromEager):
        is_same = COMPARING in done.stderr
    else:
        is_same = REPRODUCED in done.stderr
    if is_same:
        return None
    ending = clipped(errors[-1].partition("\n")[0], 300) or f"the exit status {done.returncode}"
    return f"it ends in another way, with {ending}"


def _errors_in(stderr: str) -> list[str]:
    """The type and message of each exception in the last chain that Python printed."""
    chain = _FRAMES.split(stderr.rpartition(_LATER_ERROR)[2])
    return [_MODULE.sub("", error.strip()) for error in chain]
