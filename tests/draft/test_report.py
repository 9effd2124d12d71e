"""A draft's text, JSON and HTML page."""

import json

import pytest
import torch

import exportkit as ek
from tests.draft.support import FIRST_LINE, model_of
from tests.support.browser import inspected, needs_browser

MARKUP = "</pre><img src=x><script>document.title='ran'</script> &amp; {{ 7*7 }} é中"


@pytest.fixture(scope="module")
def result():
    body = f"""
        if x.sum() > 0:  # {MARKUP}
            x = x + 1
        def fail():
            raise ValueError({MARKUP!r} + chr(27) + "[2J")
        fail()
    """
    return ek.draft_export(model_of(body), (torch.ones(2),))


def test_text():
    model = model_of("n = x.argmax().item()\nreturn x.cos() if n > 0 else x.sin()")
    result = ek.draft_export(model, (torch.arange(3.0),))
    assert repr(result) == "<DraftResult: 1 finding>"
    assert (
        str(result).replace("lambda :", "lambda:")  # Python 3.10 unparses it with the space.
        == f"""\
Draft export: 1 finding. The draft program checks what it assumed, and refuses other inputs.

1. data_dependent at {model.path}:6, in forward
   | return x.cos() if n > 0 else x.sin()
   This line depends on the values in a tensor. The draft assumes `n > 0`, as on the example.
   Locals:
     x: f32[3]
     n: 2
   Fix:
     # If this holds for every input, insert above line 6:
     torch._check(n > 0)

     # To keep both branches, replace line 6 with:
     return torch.cond(n > 0, lambda: x.cos(), lambda: x.sin())"""
    )


def test_text_cannot_drive_the_terminal(result):
    assert "\x1b" not in str(result)
    assert r"\x1b[2J" in str(result)


def test_clean_report():
    result = ek.draft_export(model_of("return x + 1"), (torch.ones(2),))
    assert str(result) == "Draft export: no findings. The model exports as it is."
    assert json.loads(result.to_json()) == {
        "version": 1,
        "ok": True,
        "has_program": True,
        "findings": [],
    }
    assert "no findings" in result.to_html()


def test_a_result_is_true_even_with_findings(result):
    clean = ek.draft_export(model_of("return x + 1"), (torch.ones(2),))
    assert (bool(result), result.ok) == (True, False)
    assert (bool(clean), clean.ok) == (True, True)


def test_json(result, tmp_path):
    result.write_json(str(tmp_path / "draft.json"))
    report = json.loads((tmp_path / "draft.json").read_bytes())
    assert (report["ok"], report["has_program"]) == (False, False)
    branch, stop = report["findings"]
    assert (branch["kind"], branch["lineno"], branch["count"]) == ("data_dependent", FIRST_LINE, 1)
    assert (branch["shapes"], branch["fix"]) == ({"x": "f32[2]"}, result.findings[0].fix)
    assert MARKUP in stop["message"]
    assert stop["stack"] == [
        {
            "filename": branch["filename"],
            "lineno": FIRST_LINE + 4,
            "function": "forward",
            "source": "fail()",
        }
    ]


FACTS = """{
    title: page.title,
    sources: all(".source").map((e) => e.textContent),
    messages: all(".message").map((e) => e.textContent),
    fixes: all(".fix").map((e) => e.textContent),
    active: all("script, img, link, iframe, [src]").length,
    linked: all("a").map((a) => page.querySelector(a.getAttribute("href")).className),
    styled: frames[0].getComputedStyle(all("section")[0]).borderLeftWidth,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
}"""


@needs_browser
def test_page_in_a_browser(result, tmp_path):
    result.write_html(tmp_path / "draft.html")
    assert inspected(tmp_path / "draft.html", FACTS) == {
        "title": "Draft export: 2 findings",
        "sources": [finding.source for finding in result.findings],
        "messages": [finding.message for finding in result.findings],
        "fixes": [finding.fix for finding in result.findings],
        "active": 0,
        "linked": ["data_dependent", "untraceable"],
        "styled": "4px",
        "overflows": False,
    }
