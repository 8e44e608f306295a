"""The docs' links, the direction of imports, and the size of folders."""

import re
from collections import Counter
from pathlib import Path

import pytest

import sft_app

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


PACKAGE = Path(sft_app.__file__).parent
# From the top. A part imports only from its own line and those below it.
LAYERS = [
    "cli commands",
    "trainer",
    "report",
    "chat",
    "evaluation profiling",
    "training",
    "export",
    "autotune checkpoint",
    "distributed",
    "model",
    "packing",
    "data",
    "hub",
    "config console notices redaction storage signals errors",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
FORBIDDEN_LIBRARIES = {
    "data": "torch|lightning",
    "hub": "torch|lightning",
    "packing": "torch|lightning",
    "model": "lightning",
}


def test_every_part_of_the_package_has_its_place():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == {
        *DEPTH,
        "__init__",
        "__main__",
    }


@pytest.mark.parametrize("part", DEPTH)
def test_imports_run_downwards(part):
    above = "|".join(name for name, depth in DEPTH.items() if depth < DEPTH[part]) or "no_part"
    libraries = FORBIDDEN_LIBRARIES.get(part, "no_library") + (
        "|hydra|omegaconf" if DEPTH[part] and part != "config" else ""
    )
    forbidden = re.compile(rf"^\s*(from|import) (sft_app(\.| import )({above})|{libraries})\b", re.MULTILINE)
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    assert [path.name for path in files if forbidden.search(path.read_text(encoding="utf-8"))] == []


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}
