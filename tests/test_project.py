"""Repository-wide checks: import side effects, and the code blocks and links in the documentation."""

import re

import pytest

from tests.documentation import PAGES, get_code_blocks
from tests.subprocesses import run_python

# Captures the path and the anchor of a Markdown link. Skips URLs.
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)
REQUIRED_PACKAGES = {"frameworks.md": ("accelerate", "lightning", "transformers")}


def get_anchors(page):
    headings = HEADING_PATTERN.findall(page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_importing_talweg_does_not_import_torch():
    assert run_python("-c", "import sys, talweg; print('torch' in sys.modules)").strip() == "False"


@pytest.mark.lab
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.cuda if page.name == "gpu.md" else pytest.mark.cpu)
        for page in PAGES
        if get_code_blocks(page, "python")
    ],
)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    for package in REQUIRED_PACKAGES.get(page.name, ()):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}  # Shared, because a block may use names from earlier blocks.
    for block in get_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_point_to_existing_files_and_headings(page):
    broken_links = []
    for path, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append((path, anchor))
    assert broken_links == []
