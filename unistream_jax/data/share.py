"""Which rows of a batch one host reads."""

from typing import NamedTuple


class Share(NamedTuple):
    """A batch is cut into `total` equal shards, of which this host's devices hold `shards`."""

    shards: tuple[int, ...] = (0,)
    total: int = 1

    def of(self, rows: int) -> list[int]:
        size = rows // self.total
        return [row for shard in self.shards for row in range(shard * size, (shard + 1) * size)]
