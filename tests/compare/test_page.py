"""The page that `write_html` writes."""

import math
from dataclasses import replace

import torch
from torch import nn

import exportkit as ek
from tests.compare.support import backend, perceptron, to_bfloat16
from tests.support.browser import inspected, needs_browser

MARKUP = "</title></td><img src=x><script>document.title='ran'</script> &amp; {{ 7*7 }} é中"
FACTS = """{
    title: page.title,
    modules: all("tbody td:nth-child(3)").map((e) => e.textContent),
    marked: all("tr.culprit td:first-child").map((e) => e.textContent),
    ringed: all(".ring").map((e) => page.querySelector(e.parentNode.href.baseVal).className),
    active: all("script, img, link, iframe, [src]").length,
    loaded: frames[0].performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    points: all("circle.total").map((e) => e.getBoundingClientRect()).map((r) => [r.x, r.y]),
    frame: all("svg")[0].getBoundingClientRect(),
}"""


@needs_browser
def test_page_in_a_browser(tmp_path):
    result = ek.compare(perceptron(3), backend(["gelu_1"], rounding=to_bfloat16))
    first, *others, last = result.rows
    rows = (
        replace(first, module=MARKUP, error=0),
        *others,
        replace(last, error=math.inf, own_error=None),
    )
    replace(result, rows=rows).write_html(tmp_path / "errors.html")
    facts = inspected(tmp_path / "errors.html", FACTS)
    points, frame = facts.pop("points"), facts.pop("frame")
    assert facts == {
        "title": "Comparison: the culprit is gelu_1 (aten.gelu.default) in 1.1",
        "modules": [row.module for row in rows],
        "marked": ["gelu_1"],
        "ringed": ["culprit"],
        "active": 0,
        "loaded": 0,
        "overflows": False,
    }
    assert all(frame["left"] < x < frame["right"] for x, _ in points)
    assert all(frame["top"] < y < frame["bottom"] for _, y in points)
    assert points == sorted(points) and len({x for x, _ in points}) == len(rows)
    heights = [-y for _, (_, y) in sorted(zip([row.error for row in rows], points, strict=True))]
    assert heights == sorted(heights) and heights[0] < heights[1]


def test_a_program_without_ops(tmp_path):
    program = torch.export.export(nn.Identity(), (torch.ones(2),))
    ek.compare(program, program).write_html(str(tmp_path / "errors.html"))
    assert "the two agree" in (tmp_path / "errors.html").read_text(encoding="utf-8")
