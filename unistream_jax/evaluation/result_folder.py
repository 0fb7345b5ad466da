"""The folder of `eval --out`: the result, its report, and what lets the evaluation resume."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unistream_jax.errors import UserError
from unistream_jax.evaluation.report import sections
from unistream_jax.evaluation.result import REPORT, RESULT, Result
from unistream_jax.folders import FolderFormat, new_file, require_vacant
from unistream_jax.locations import local_copy
from unistream_jax.pages.html import write_page

FORMAT = FolderFormat("unistream evaluation", "evaluation.json")


def claim(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuses a folder that holds something else, so that two runs' outputs are never mixed."""
    if not (folder / FORMAT.header).exists():
        require_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        FORMAT.write_header(folder, dict(settings))
    found = FORMAT.read_header(folder)
    if changed := [
        name for name in found | dict(settings) if found.get(name) != settings.get(name)
    ]:
        raise UserError(
            f"{folder}: holds an evaluation with another {changed[0]}; choose another --out"
        )


def checksum(path: Path) -> int:
    """Of a file, or of the files in a folder."""
    total = 0
    for file in sorted(local_copy(path).iterdir()) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                while block := stream.read(1 << 24):
                    total = zlib.crc32(block, total)
    return total


def save(result: Result, folder: Path) -> None:
    with new_file(folder / RESULT) as file:
        file.write(result.to_json().encode() + b"\n")
    write_page(folder / REPORT, f"unistream eval {result['task']}", sections(result))
