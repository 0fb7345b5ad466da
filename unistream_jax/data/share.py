"""The rows of a batch that one host reads."""

from typing import NamedTuple


class Share(NamedTuple):
    """One host's share of a batch. The default is the whole batch.

    Attributes:
        shards: The shards that this host's devices hold.
        total: The number of equal shards into which a batch is cut.
    """

    shards: tuple[int, ...] = (0,)
    total: int = 1

    def of(self, rows: int) -> list[int]:
        """Returns this host's row numbers in a batch of `rows`."""
        size = rows // self.total
        return [row for shard in self.shards for row in range(shard * size, (shard + 1) * size)]
