"""Runs the Python examples in the manual. The examples of one page build on each other."""

import re
from pathlib import Path

import pytest
from support import Ran

from fuseline.compiler.runner import recording

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
COMPILES = re.compile(r"\.(compile|explain|verify)\(|FusedBatchNorm")


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name)
def test_the_examples_run_and_those_that_compile_run_our_kernels(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    with recording() as events:
        exec(program, {})
    assert Ran(events).kernels() or not COMPILES.search(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
