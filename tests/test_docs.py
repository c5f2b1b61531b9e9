"""Runs the Python examples in the manual, and builds its site. The examples of one page build on each other."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import typer
from nnunet_cases import PLAIN, write_case
from support import Ran, import_monai

from fuseline.cli import application
from fuseline.frontends.onnx.rules import RULES
from fuseline.perf.work import Work
from fuseline.runtime.runner import recording

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PACKAGES = ["", ".nn", ".perf", ".record", ".record.burn", ".concepts", ".distributed", ".scans"]
COMPILES = re.compile(r"\.(compile|explain|verify)\(|FusedBatchNorm")


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name)
def test_the_examples_run_and_those_that_compile_run_our_kernels(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    for table in re.findall(r"```csv\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        Path("labels.csv").write_text(table, "utf-8")
    if "examples/" in program:
        shutil.copytree(ROOT / "examples", "examples")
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


@pytest.mark.parametrize("package", PACKAGES)
def test_each_public_name_has_a_docstring_and_a_place_in_the_manual(package):
    module, manual = import_module("fuseline" + package), "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    # A dataclass without a docstring is given its signature as one.
    texts = {name: getattr(module, name).__doc__ or "" for name in module.__all__}
    assert [name for name, text in texts.items() if not text or text.startswith(f"{name}(")] == []


def test_the_manual_lists_each_onnx_operator_with_a_kernel():
    table = "".join(re.findall(r"^\|.*", (ROOT / "docs/model-files.md").read_text("utf-8"), re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", table)) == set(RULES)


def test_the_site_builds_and_its_reference_has_each_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    entries = set(re.findall(r'<h\d id="(fuseline[\w.]*)"', (tmp_path / "api.html").read_text("utf-8")))
    names = [
        f"fuseline{package}.{name}" for package in PACKAGES for name in import_module("fuseline" + package).__all__
    ]
    assert [name for name in names if name not in entries] == ["fuseline.__version__"]
    assert 'href="examples/meshnet.py"' in (tmp_path / "scans.html").read_text("utf-8")
    assert (tmp_path / "examples/meshnet.py").is_file()


def options_of(command):
    """The spellings of each."""
    yield from ((*each.opts, *each.secondary_opts) for each in command.params if each.param_type_name == "option")
    for subcommand in getattr(command, "commands", {}).values():
        yield from options_of(subcommand)


def test_each_option_of_each_command_is_in_the_manual():
    written = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", "".join(page.read_text("utf-8") for page in PAGES)))
    options = list(options_of(typer.main.get_command(application)))
    assert ("--burn-version",) in options
    assert [spellings for spellings in options if written.isdisjoint(spellings)] == []


def test_the_manual_lists_the_settings_that_are_read_and_the_terms_of_a_profile():
    read = set(re.findall(r'"(FUSELINE_\w+)"', (ROOT / "src/fuseline/settings.py").read_text("utf-8")))
    assert set(re.findall(r"^\| `(FUSELINE_\w+)", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.M)) == read
    terms = (ROOT / "docs/performance-model.md").read_text("utf-8").split("## The terms")[1].split("\n## ")[0]
    rows = [line for line in terms.splitlines() if line.startswith("|")]
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == set(Work._fields)
