"""Where a piece of audio is stored."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Recording:
    """An audio file or a member of the tar file `path`, and one channel of it or their mean."""

    path: Path
    member: tuple[str, int, int] | None = None  # Name, offset and size.
    channel: int | None = None
    content: bytes | None = field(default=None, repr=False)  # If given, `path` only names it.

    def __str__(self) -> str:
        return f"{self.path}:{self.member[0]}" if self.member else str(self.path)
