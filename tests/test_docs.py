"""The README and the manual: their code runs, their links lead somewhere, and they miss nothing."""

import importlib.util
import re
import shlex

import pytest
from helpers import ROOT, cli, python

import replaytool
from replaytool.cli import main
from replaytool.sources import FORMATS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """`sh` and `python` blocks run here. CI runs the README's `scripts/` commands itself."""
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    monkeypatch.chdir(tmp_path)
    cli("demo", ".")
    (tmp_path / "demo.zarr").rename(
        tmp_path / ("out.zarr" if page.name != "README.md" else ".demo")
    )
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("replaytool "):
            assert cli(*shlex.split(line, comments=True)[1:]).exit_code == 0, line
    python(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_flag_format_and_public_name_is_documented():
    flags = [
        p.opts[-1] for c in main.commands.values() for p in c.params if p.opts[-1].startswith("-")
    ]
    for page, names in {"commands": flags, "sources": FORMATS, "api": replaytool.__all__}.items():
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if name not in text] == []
