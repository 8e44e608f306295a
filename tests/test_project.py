"""The docs' links, and the direction of imports."""

import re
from pathlib import Path

import pytest

import sft_app

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


FORBIDDEN_IMPORTS = {
    "data": "torch|lightning|hydra|sft_app.(packing|model|training|audit|report|commands)",
    "packing": "torch|lightning|hydra|sft_app.(data|model|training|audit|report|commands)",
    "model": "lightning|hydra|omegaconf|sft_app.(data|training|audit|report|commands)",
    "training": "hydra|omegaconf|sft_app.(audit|report|commands)",
    "audit": "hydra|omegaconf|sft_app.(report|commands)",
    "report": "hydra|omegaconf|sft_app.commands",
}


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_imports_run_one_way(package):
    forbidden = re.compile(rf"^\s*(from|import) ({FORBIDDEN_IMPORTS[package]})\b", re.MULTILINE)
    files = list((Path(sft_app.__file__).parent / package).rglob("*.py"))
    assert files
    assert [path.name for path in files if forbidden.search(path.read_text(encoding="utf-8"))] == []
