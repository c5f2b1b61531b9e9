"""Runs the Python examples in the manual. The examples of one page build on each other."""

import re
from importlib import import_module
from pathlib import Path

import pytest
from nnunet_cases import PLAIN, write_case
from support import Ran, import_monai

from fuseline.frontends.onnx.rules import RULES
from fuseline.runtime.runner import recording

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
COMPILES = re.compile(r"\.(compile|explain|verify)\(|FusedBatchNorm")


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name)
def test_the_examples_run_and_those_that_compile_run_our_kernels(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    for table in re.findall(r"```csv\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        Path("labels.csv").write_text(table, "utf-8")
    if "monai" in program:
        import_monai()
    if "from_nnunet" in program:
        model, (scan,) = write_case(PLAIN, tmp_path)
        model.rename("model"), scan.rename("ct.nii.gz")
    with recording() as events:
        exec(program, {})
    assert Ran(events).kernels() or not COMPILES.search(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "package", ["", ".nn", ".perf", ".record", ".record.burn", ".concepts", ".distributed", ".scans"]
)
def test_each_public_name_has_a_docstring_and_a_place_in_the_manual(package):
    module, manual = import_module("fuseline" + package), "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    # A dataclass without a docstring is given its signature as one.
    texts = {name: getattr(module, name).__doc__ or "" for name in module.__all__}
    assert [name for name, text in texts.items() if not text or text.startswith(f"{name}(")] == []


def test_the_manual_lists_each_onnx_operator_with_a_kernel():
    table = "".join(re.findall(r"^\|.*", (ROOT / "docs/model-files.md").read_text("utf-8"), re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", table)) == set(RULES)
