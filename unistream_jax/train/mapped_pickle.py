"""Hands objects to another process through a file, whose arrays that process maps, not copies."""

import functools
import io
import mmap
import pickle
import struct
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from unistream_jax.text.tokenizer import TextTokenizer

_ALIGNMENT = 64
_COPIED_BYTES = 4096  # Smaller arrays stay inside the pickle.
_OFFSET = struct.Struct("<Q")
_CACHE_TYPE = type(functools.cache(len))


def _empty_cache(function: Any, size: int | None) -> Any:
    return functools.lru_cache(size)(function)


class _Pickler(cloudpickle.Pickler):
    """An object's own caches arrive empty."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, TextTokenizer):  # The library's pickle drops some of its settings.
            return TextTokenizer, (obj._bpe, obj.vocabulary)
        if isinstance(obj, _CACHE_TYPE):
            module, name = sys.modules.get(obj.__module__), getattr(obj, "__qualname__", "")
            if getattr(module, name, None) is not obj:
                return _empty_cache, (obj.__wrapped__, obj.cache_parameters()["maxsize"])
        return super().reducer_override(obj)


def dump(value: Any, path: Path) -> None:
    """Writes the arrays, then their offsets and the pickle, and last where those start."""
    spans, pickled = [], io.BytesIO()
    with path.open("wb") as file:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _COPIED_BYTES:
                return True
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.tell() + raw.nbytes))
            file.write(raw)
            return False

        _Pickler(pickled, 5, stays_inside).dump(value)
        start = file.tell()
        file.write(pickle.dumps((spans, pickled.getvalue())) + _OFFSET.pack(start))


def load(path: Path) -> Any:
    """Reads a dump. Large arrays are read-only, and stay valid when the file is removed."""
    with path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    (start,) = _OFFSET.unpack(view[-_OFFSET.size :])
    spans, pickled = pickle.loads(view[start:])
    return pickle.loads(pickled, buffers=[view[first:end] for first, end in spans])
