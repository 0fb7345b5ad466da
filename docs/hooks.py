"""MkDocs hooks that add the pages from outside docs/, and expand the API reference.

Links in the Markdown are written for a git host. They are redirected here to the site's pages.
"""

import ast
import html
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# Each page's path in the site, by its source's path in the repository.
_OUTSIDE = {"BUILD.md": "install.md", "CHANGELOG.md": "changelog.md"} | {
    f"notebooks/{path.name}": f"notebooks/{path.stem}.md" for path in ROOT.glob("notebooks/*.ipynb")
}
_outputs: list[str] = []  # Notebooks' outputs as HTML, which must bypass the Markdown parser.


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in _OUTSIDE.items():
        text = _notebook(source) if source.endswith(".ipynb") else (ROOT / source).read_text()
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    here = page.file.src_uri
    source = next((x for x, each in _OUTSIDE.items() if each == here), f"docs/{here}")

    def redirected(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        target = _OUTSIDE.get(target, target.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    markdown = re.sub(r"(?<=\]\()[\w./-]+\.(md|ipynb)(?=[#)])", redirected, markdown)
    return re.sub(r"<!-- public names of ([\w.]+) -->", lambda x: _public_names(x[1]), markdown)


def on_page_content(content: str, **_: Any) -> str:
    return re.sub(r"<!-- output (\d+) -->", lambda x: _outputs[int(x[1])], content)


def _public_names(package: str) -> str:
    """Returns a mkdocstrings block for each name in the package's `__init__.pyi`, sorted.

    A name that a page lists explicitly is left to that page.
    """
    listed = {x for path in ROOT.glob("docs/api/*.md") for x in path.read_text().splitlines()}
    folder = ROOT / package.replace(".", "/")
    prefix, paths = package.partition(".")[2] or "us", {}
    for line in ast.parse((folder / "__init__.pyi").read_text()).body:
        for name in (x.name for x in line.names) if isinstance(line, ast.ImportFrom) else ():
            if line.module or not (folder / name).is_dir():  # A system has a page of its own.
                paths[name] = ".".join(filter(None, (package, line.module, name)))
    return "\n".join(
        f"::: {paths[name]}\n    options:\n      heading: {prefix}.{name}\n"
        f"      toc_label: {name}\n      heading_level: 2\n"
        f"      inherited_members: {'.session.' in paths[name]}\n"
        for name in sorted(paths, key=str.lower)
        if f"::: {paths[name]}" not in listed
    )


def _notebook(source: str) -> str:
    """Returns the executed copy of a notebook as Markdown."""
    if not (executed := ROOT / "build" / source).exists():
        raise PluginError(f"{source} has not been executed; run `make docs`")
    blocks = []
    for cell in json.loads(executed.read_text())["cells"]:
        text = "".join(cell["source"])
        blocks.append(f"```python\n{text}\n```" if cell["cell_type"] == "code" else text)
        for output in cell.get("outputs", ()):
            if output.get("name") != "stderr":  # It holds progress lines.
                blocks.append(f"<!-- output {len(_outputs)} -->")
                _outputs.append(f'<div class="output">{_as_html(output)}</div>')
    return "\n\n".join(blocks)


def _as_html(output: dict[str, Any]) -> str:
    data = output.get("data") or {"text/plain": output["text"]}
    if "text/html" in data:
        return "".join(data["text/html"])
    if "image/png" in data:
        return f'<img alt="A plot" src="data:image/png;base64,{"".join(data["image/png"])}">'
    return f"<pre>{html.escape(''.join(data['text/plain']))}</pre>"
