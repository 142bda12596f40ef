"""Every snippet in the manual runs, every link leads somewhere, and generated pages are current."""

import importlib.util
import re
import runpy
import shlex
from pathlib import Path

import pytest
from processes import ROOT

import jaxffn as ffn
from jaxffn.cli.main import parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: (\w+) -->\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for needs, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if needs and not importlib.util.find_spec(needs):
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "yaml" and not code.startswith("repos:"):
            Path("snippet.yaml").write_text(code, encoding="utf-8")
            assert isinstance(ffn.load_spec("snippet.yaml"), ffn.Spec)
        elif language == "sh":
            for line in re.findall(r"^jaxffn (.*)", code.replace("\\\n", " "), re.MULTILINE):
                assert parser().parse_args(shlex.split(line.split(" > ")[0], comments=True)).command


@each_page
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"
