"""Finds the Markdown pages of the repository, and their code blocks."""

import re

from tests.subprocesses import REPOSITORY_ROOT

PAGES = sorted(
    page for pattern in ("*.md", "docs/*.md", "benchmarks/*.md") for page in REPOSITORY_ROOT.glob(pattern)
)


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
