"""Timing peers side by side, and printing the results."""

import timeit

ROUND_SECONDS = 0.02


def interleaved(calls, rounds=15):
    """Seconds per call for each of `calls` (name -> function or `timeit.Timer`).

    The peers take turns, so a slow spell of the machine hits them all, and each keeps its best
    round. A quick call is repeated until its round lasts `ROUND_SECONDS`.
    """
    timers = {n: c if isinstance(c, timeit.Timer) else timeit.Timer(c) for n, c in calls.items()}
    repeats = {name: _repeats(timer) for name, timer in timers.items()}
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(rounds):
        for name, timer in timers.items():
            best[name] = min(best[name], timer.timeit(repeats[name]) / repeats[name])
    return best


def _repeats(timer):
    count = 1
    while timer.timeit(count) < ROUND_SECONDS:
        count *= 2
    return count


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def verdict(met):
    return "met" if met else "MISSED"


def table(title, header, rows):
    """Print a Markdown table."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)
