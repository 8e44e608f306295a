"""The docs' links, and the pointers to the docs in the code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("docs", "benchmarks", "conf", "examples", "launch", "qualify", "sft_app")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in ROOT.glob(f"{folder}/**/*.md"))])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_in_the_docs_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)) if not exists(link)] == []


def test_pages_that_the_code_names_exist():
    sources = (path for folder in FOLDERS for path in ROOT.glob(f"{folder}/**/*"))
    texts = (path.read_text(encoding="utf-8") for path in sources if path.suffix in (".py", ".sh", ".sbatch", ".yaml"))
    named = {name for text in texts for name in re.findall(r"\b(?:docs|benchmarks|qualify)/\w+\.md", text)}
    assert [name for name in named if not (ROOT / name).is_file()] == []
