"""Opening a page in Chromium, at the width of a phone, and asking it questions."""

import json
import os
import shutil
import subprocess
from urllib.parse import unquote

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

INSPECTOR = """<meta charset="utf-8"><iframe src="%s" width="400"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  document.documentElement.textContent = encodeURIComponent(JSON.stringify(%s));
};
</script>"""


def inspected(path, expression):
    """The value of a JavaScript expression, in which `page` is the document and `all` a query."""
    inspector = path.with_name("inspector.html")
    inspector.write_text(INSPECTOR % (path.name, expression), encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={path.with_name('profile')}", inspector.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(unquote(dom.partition("<html>")[2].partition("</html>")[0]))
