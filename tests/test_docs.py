"""The names and paths that the manual shows exist. `make docs` checks its links."""

import pkgutil
import re

import pytest

from tests.conftest import ROOT
from unistream_jax.registry import BUILT_IN_SYSTEMS

PAGES = sorted([*ROOT.glob("docs/**/*.md"), ROOT / "README.md", ROOT / "BUILD.md"])
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
DOTTED = r"(?:\.[A-Za-z_]\w*)+"
ENTRY_POINT_GROUP = "unistream_jax.plugins"


def resolves(name):
    """Takes a name from `unistream_jax` or `us` on, or one that is relative to that package."""
    relative = re.sub(r"^(us|unistream_jax)\.", "", name)
    try:
        pkgutil.resolve_name(f"unistream_jax.{relative}")
    except (ImportError, AttributeError):
        return False
    return True


@each_page
def test_names_resolve(page):
    text = page.read_text()
    roots = "|".join(["unistream_jax", "us", *BUILT_IN_SYSTEMS])
    names = set(re.findall(rf"(?<![\w./-])(?:{roots}){DOTTED}", text))
    for module, imported in re.findall(r"from (unistream_jax[\w.]*) import ([\w, ]+)", text):
        names |= {f"{module}.{name.split()[0]}" for name in imported.split(",")}
    names = {x for x in names - {ENTRY_POINT_GROUP} if not x.endswith((".md", ".py"))}
    assert sorted(name for name in names if not resolves(name)) == []


def test_the_papers_functions_resolve():
    functions = re.findall(
        r"^\|[^|]*\|([^|]*)\|[^|]*\|[^|]*\|$", (ROOT / "docs/papers.md").read_text(), re.M
    )
    names = re.findall(rf"`(\w+{DOTTED})`", " ".join(functions))
    assert len(names) > 20 and [name for name in names if not resolves(name)] == []


def test_the_changelogs_new_imports_resolve():
    text = (ROOT / "CHANGELOG.md").read_text()
    names = re.findall(r"^\| `[\w.]+` \| `([\w.]+)` \|$", text, re.M)
    assert len(names) > 20 and [name for name in names if not resolves(name)] == []


@each_page
def test_paths_exist(page):
    text = page.read_text()
    folders = "docs|experiments|launch|notebooks|tests|unistream_jax"
    whole = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*[\w/]", text)
    missing = [path for path in whole if not (ROOT / path).exists()]
    # Tables give Python files from the folder that their page names.
    bases = [ROOT / name for name in ("", "experiments", "tests", "unistream_jax")]
    short = re.findall(r"`([\w/]+/\w+\.py)`", text)
    missing += [path for path in short if not any((base / path).exists() for base in bases)]
    links = re.findall(r"\]\(([\w./-]+)[#)]", text)
    missing += [path for path in links if not (page.parent / path).exists()]
    assert missing == []


def test_the_new_system_is_the_tested_one():
    page = (ROOT / "docs/extending/system.md").read_text()
    source = (ROOT / "tests/extensions/denoiser.py").read_text()
    *blocks, _usage = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks and [block for block in blocks if block not in source] == []
