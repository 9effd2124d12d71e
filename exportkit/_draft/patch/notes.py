"""The comment lines above a diff, which `patch` and `git apply` skip."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from exportkit._draft.patch.revision import LineFix, Revision, Spot
from exportkit._draft.patch.trials import Trials
from exportkit._draft.result import Finding
from exportkit._text import counted

_LOOP_GRADIENTS = "do not train with it: torch.while_loop has wrong gradients if it makes no turn."


def notes_on(
    revision: Revision, fixes: Mapping[Spot, LineFix], trials: Trials, left_out: Iterable[Finding]
) -> str:
    calls = counted(len(trials), "call")
    notes = [f"The patched code was traced, and agrees with the original on {calls}."]
    for filename, file in revision.files.items():
        moved = {n for at, lines in revision.extents.items() if at[0] == filename for n in lines}
        ran = trials.watch.ways_out_of
        if missed := [
            n for n in sorted(moved & file.source.statement_lines) if not ran(filename, n)
        ]:
            lines = f"line{'s' * (len(missed) > 1)} {', '.join(map(str, missed))}"
            notes.append(f"{file.source.name}: no call reached {lines}.")
        if any("torch.while_loop(" in text for text, _ in file.lines):
            notes.append(f"{file.source.name}: {_LOOP_GRADIENTS}")
    for spot, fix in fixes.items():
        if fix.checks and spot in revision.extents:
            needs = " and ".join(f"`{check}`" for check in fix.checks)
            where = f"{revision.files[spot[0]].source.name}:{spot[1]}"
            notes.append(f"{where}: an op needs {needs}, so other inputs are now refused.")
    notes += [f"{each.filename}:{each.lineno}: {each.message}" for each in left_out]
    wrapper = textwrap.TextWrapper(98, initial_indent="# ", subsequent_indent="#   ")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return "".join(f"{wrapper.fill(note)}\n" for note in notes)
