"""Tells a sound model folder from a damaged one: by its checksums, or else by its values."""

import functools
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from zlib_ng.zlib_ng import crc32  # The same sum as zlib's, several times as fast.

from unistream_jax import schema
from unistream_jax.errors import UserError
from unistream_jax.folders import FolderFormat
from unistream_jax.threads import threaded
from unistream_jax.weights.tensor_files import (
    is_finite,
    open_tensors,
    require_finite,
    stored_pieces,
    tensor_file_names,
)

TOKENIZER = "tokenizer.json"
CHECKSUMS = FolderFormat("unistream checksums", "checksums.json")
_READ_BYTES, _PIECE_VALUES = 1 << 20, 1 << 18  # These stay in a core's cache.
_RUN, _STRAY_ZEROS = 512, 8  # A run of so many zeros is no accident of training.
# Layers that start at zero stay so where nothing trains them.
_MAY_BE_ZERO = re.compile(
    r".*/(down_proj|o_proj|final_proj|\w*modulation\w*|interval|projection|speaker|head|spectrum"
    r"|correction)/.*"
)


def checksums(folder: Path) -> dict[str, str]:
    """Returns the CRC-32 of a local folder's weight files and tokenizer, read in parallel."""
    names = [*tensor_file_names(folder), *[TOKENIZER] * (folder / TOKENIZER).is_file()]
    return dict(zip(names, threaded(file_checksum, [folder / x for x in names]), strict=True))


def file_checksum(path: Path) -> str:
    found = path.stat()
    return _checksum(path, (found.st_ino, found.st_size, found.st_ctime_ns))


@functools.lru_cache(256)
def _checksum(path: Path, version: tuple[int, ...]) -> str:
    """This is cached, since a training stage opens the same model several times."""
    if path.name == TOKENIZER:  # As text, so that other line ends make no difference.
        return f"{crc32(path.read_text('utf-8-sig', 'replace').strip().encode()):08x}"
    total = 0
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            total = crc32(piece, total)
    return f"{total:08x}"


@dataclass(frozen=True)
class Checksums:
    """The contents of `checksums.json`."""

    crc32: dict[str, str]  # By file.
    trained_on: tuple[str, ...]  # The fingerprints of data sets.


def write_checksums(folder: Path, trained_on: tuple[str, ...]) -> None:
    CHECKSUMS.write_header(folder, asdict(Checksums(checksums(folder), trained_on)))


def stored_checksums(folder: Path) -> Checksums | None:
    if not (path := folder / CHECKSUMS.header).is_file():
        return None
    return schema.parse(Checksums, CHECKSUMS.read_header(folder), str(path))


def verify_checksums(local: Path, stored: Mapping[str, str], origin: Path) -> None:
    found = checksums(local)
    for name in sorted(found.keys() - {TOKENIZER} | stored.keys()):
        if found.get(name) != stored.get(name):
            raise UserError(
                f"{origin / name}: is damaged, or belongs to another model: it does not match "
                f"{CHECKSUMS.header}; restore it from a sound copy"
            )


def check_stored_values(local: Path, origin: Path) -> None:
    """Runs `check_values` on the few tensors that a quick pass over the files finds doubtful."""

    def doubtful(file: str) -> set[str]:
        pieces = stored_pieces(local / file, _PIECE_VALUES)
        return {n for n, x in pieces if x.size < _RUN or _zero_runs(x).any() or not is_finite(x)}

    names = set[str]().union(*threaded(doubtful, tensor_file_names(local)))
    check_values({name: x for name, x in open_tensors(local).items() if name in names}, origin)


def check_values(tensors: Mapping[str, Any], origin: Path | str) -> None:
    """Refuses weights that no training gives. It is for those that have no checksums."""
    try:
        for name, tensor in tensors.items():
            if _is_zeroed(name, require_finite(name, np.asarray(tensor))):
                raise UserError(f"the weights are damaged: {name} has been zeroed")
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _zero_runs(values: Float[np.ndarray, "..."]) -> Bool[np.ndarray, " runs"]:
    """Returns whether each whole run of values is all zero."""
    runs = values.ravel()[: values.size - values.size % _RUN].view(np.uint64)
    return np.bitwise_or.reduce(runs.reshape(-1, _RUN * values.itemsize // 8), axis=1) == 0


def _is_zeroed(name: str, values: Float[np.ndarray, "..."]) -> bool:
    """Detects zeroed weights. Whole rows or columns may be dead units, or a table's padding."""
    if name.endswith("bias") or "/principal/" in name:  # Eigenvectors may be sparse.
        return False
    bits = values.view(f"u{values.itemsize}")
    if values.ndim < 2:
        return name.endswith("scale") and not bits.any()
    empty = _zero_runs(values)
    if len(empty) and not empty.any():
        return False
    if not _MAY_BE_ZERO.fullmatch(name) and (2 * empty.sum() > len(empty) or not bits.any()):
        return True
    padded = np.pad(empty, (1, 2))  # A run of zeros begins and ends in the pieces beside these.
    near = (padded[:-2] | padded[1:-1] | padded[2:]).repeat(_RUN)[: bits.size].reshape(bits.shape)
    live = bits.any(axis=-1, keepdims=True) & bits.any(axis=-2, keepdims=True)
    return int(np.count_nonzero(near & live & (bits == 0))) > _STRAY_ZEROS
