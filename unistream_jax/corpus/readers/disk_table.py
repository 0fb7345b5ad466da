"""Provides lookups over a corpus of any size, in a few megabytes of memory."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

Key = str | tuple[int, ...]


class DiskTable:
    """JSON values in a temporary SQLite file. Keys that are tuples sort as numbers."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE t (key BLOB PRIMARY KEY, value TEXT) WITHOUT ROWID")
        self._count = 0

    def __del__(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return self._count

    def add(self, key: Key, value: Any = None) -> bool:
        """Stores a value unless its key is taken, and returns whether the key was new."""
        row = _stored(key), json.dumps(value)
        added = self._database.execute("INSERT OR IGNORE INTO t VALUES (?, ?)", row).rowcount
        self._count += added
        return bool(added)

    def put(self, key: Key, value: Any) -> None:
        """Stores a value in place of any earlier one."""
        self.pop(key)
        self.add(key, value)

    def count(self, number: int) -> None:
        """Counts one more occurrence of a number."""
        if not self.add((number,), 1):
            self._database.execute("UPDATE t SET value=value+1 WHERE key=?", [_stored((number,))])

    def counts(self) -> Iterator[tuple[int, int]]:
        """Yields each number and its count, in ascending order."""
        for key, value in self._database.execute("SELECT key, value FROM t ORDER BY key"):
            yield int.from_bytes(key), int(value)

    def get(self, key: Key, default: Any = None) -> Any:
        row = self._database.execute("SELECT value FROM t WHERE key=?", [_stored(key)]).fetchone()
        return json.loads(row[0]) if row else default

    def pop(self, key: Key) -> Any:
        value = self.get(key)
        self._count -= self._database.execute("DELETE FROM t WHERE key=?", [_stored(key)]).rowcount
        return value

    def values(self) -> Iterator[Any]:
        """Yields the values in the order of their keys."""
        for (value,) in self._database.execute("SELECT value FROM t ORDER BY key"):
            yield json.loads(value)


def _stored(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    return b"".join(number.to_bytes(8) for number in key)
