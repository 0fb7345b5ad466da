"""Rows of packed utterances, planned from stored lengths and dealt to hosts.

A small split is one block. A large one is dealt to blocks in random runs of neighbours. A row's
block must be known without planning, so each block's number of rows is fixed at the start. Up to
64 blocks are all counted. Of more, 16 are, and each other gets rows in proportion to its length in
the index, with a margin of five standard deviations. It is then packed less tightly, to fill them.
"""

import abc
import functools
import heapq
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE
from unistream_jax.data.labels import Label
from unistream_jax.data.packing import Share
from unistream_jax.progress import say

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    import grain

    from unistream_jax.data.shards import Split


# The rows, and the utterances left out by reason.
type PackedRows[T] = tuple[list[list[T]], Counter[str]]
WHOLE_UTTERANCES, BLOCK_UTTERANCES = 32_768, 2048
COUNTED_BLOCKS, SAMPLED_BLOCKS = 64, 16
_MARGIN_DEVIATIONS = 5
CHUNK_STEPS = 96  # For a worker process: several blocks, so that few are planned by two workers.
_LONGEST_RUN, _FEWEST_RUNS = 32, 65_536
_SAMPLES_PER_WORD = 2 * FRAME_SAMPLES  # A word takes about as many positions as this much audio.
_LANE_ROWS = 16
_THREADS = 4  # So that several parts can wait for a bucket at once.


class ReadAhead[K: Hashable, T]:
    """Keeps the parts that were last asked for. A worker process starts with none."""

    def __init__(self) -> None:
        self._pool, self._lock = ThreadPoolExecutor(_THREADS), threading.Lock()
        self._parts: OrderedDict[K, Future[T]] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReadAhead, ()

    def fetch(self, key: K, load: Callable[[K], T], kept: int) -> Future[T]:
        with self._lock:
            future = self._parts.pop(key, None) or self._pool.submit(load, key)
            self._parts[key] = future
            while len(self._parts) > kept:
                self._parts.popitem(last=False)
            return future


class _Block[T](NamedTuple):
    split: "Split"
    rows: list[list[T]]


class PackedSource[T](abc.ABC):
    """A split's utterances, packed into rows. `hours` limits it to a seeded random part."""

    columns: ClassVar[tuple[str, ...]]  # Read ahead, a block at a time.

    def __init__(self, split: "Split", seed: int, hours: float | None = None) -> None:
        self.split, index = split, split.index
        self._run = min(max(len(split) // _FEWEST_RUNS, 1), _LONGEST_RUN)
        starts = np.arange(0, len(split), self._run)
        samples = np.add.reduceat(index["samples"], starts, dtype=np.int64)
        words = np.add.reduceat(np.maximum(index["words"], 0), starts, dtype=np.int64)
        runs = np.random.default_rng(seed).permutation(len(starts))
        if hours:
            elapsed = np.cumsum(samples[runs]) / SAMPLE_RATE / 3600
            runs = runs[: np.searchsorted(elapsed, hours) + 1]
        self.utterances = int(np.minimum(len(split) - starts[runs], self._run).sum())
        self.in_blocks = self.utterances > WHOLE_UTTERANCES
        count = self.utterances // BLOCK_UTTERANCES if self.in_blocks else 1
        self._runs = np.array_split(runs, count)

        self.rejections, counts = Counter[str](), list[int]()
        self.sampled = 0  # The utterances that `rejections` speaks of.
        for number in range(count if count <= COUNTED_BLOCKS else SAMPLED_BLOCKS):
            rows, rejections = self._plan(labels := self._labels(number), number)
            self._measure(rows)
            counts.append(len(rows))
            self.rejections += rejections
            self.sampled += len(labels)
            if not number:
                self.first_rows, self._first = rows, self._with_records(rows, number)
        lengths = samples + _SAMPLES_PER_WORD * words
        each = np.array([max(lengths[runs].sum(), 1) for runs in self._runs])
        ratios = counts / each[: len(counts)]
        allowed = (ratios.mean() + _MARGIN_DEVIATIONS * ratios.std()) * each[len(counts) :]
        self._sizes = np.append(counts, np.ceil(allowed)).astype(np.int64)
        self._ends = np.cumsum(self._sizes)
        self._planned, self._kept_blocks = ReadAhead[int, _Block[T]](), 1

    @abc.abstractmethod
    def _plan(self, labels: dict[int, Label], number: int) -> PackedRows[T]: ...

    def _measure(self, rows: list[list[T]]) -> None:  # noqa: B027 (an optional hook)
        """Gets the rows of each block that is counted at the start."""

    def _fitted(self, rows: list[list[T]]) -> list[list[T]]:
        """Returns a later block's rows, within any limits set from the counted blocks."""
        return rows

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def rejected(self) -> str:
        counts = ", ".join(f"{count} ({why})" for why, count in self.rejections.most_common())
        among = f" in a sample of {self.sampled}" if self.sampled < self.utterances else ""
        return f"rejected {counts or 'none'}{among}"

    def entries(self, row: int) -> tuple["Split", list[T]]:
        """Returns the split to read from, and a row's entries. Row numbers go on across epochs."""
        epoch, row = divmod(row, len(self))
        number = int(np.searchsorted(self._ends, row, "right"))
        block = self._fetch(number).result() if number else self._first
        size = int(self._sizes[number])
        offset = int(row - self._ends[number]) + size
        # Should a block outgrow even its margin, its rows take turns from one epoch to the next.
        return block.split, block.rows[(epoch * size + offset) % len(block.rows)]

    def walk(self, seed: int, lane: int, lanes: int) -> Callable[[int], int]:
        """Maps each position of an endless walk to a row. Together, the lanes pass every row."""
        import grain

        self._kept_blocks += 2
        first = lane * len(self) // lanes
        length = max((lane + 1) * len(self) // lanes - first, 1)

        @functools.lru_cache(2)
        def block_order(turn: int) -> tuple[np.ndarray, np.ndarray]:
            order = np.random.default_rng([seed, turn]).permutation(len(self._sizes))
            return order, np.cumsum(self._sizes[order])

        @functools.lru_cache(2)
        def row_order(size: int) -> grain.MapDataset[int]:
            return grain.MapDataset.range(size).shuffle(seed).repeat()

        def row_at(position: int) -> int:
            turn, place = position // length, first + position % length
            order, ends = block_order(turn)
            rank = int(np.searchsorted(ends, place, "right"))
            for number in filter(None, order[rank : rank + 2].tolist()):
                self._fetch(number)  # The next one is planned while this one is used.
            size = int(self._sizes[order[rank]])
            offset = row_order(size)[turn * size + place - int(ends[rank]) + size]
            return turn * len(self) + int(self._ends[order[rank]]) - size + offset

        return row_at

    def _members(self, number: int) -> np.ndarray:
        members = (np.sort(self._runs[number])[:, None] * self._run + np.arange(self._run)).ravel()
        return members[members < len(self.split)]

    def _labels(self, number: int) -> dict[int, Label]:
        members = self._members(number)
        return dict(zip(members.tolist(), self.split.read_labels(members), strict=True))

    def _with_records(self, rows: list[list[T]], number: int) -> _Block[T]:
        if not self.in_blocks:
            return _Block(self.split, rows)
        return _Block(self.split.holding(self.columns, self._members(number)), rows)

    def _load(self, number: int) -> _Block[T]:
        rows = self._fitted(self._plan(self._labels(number), number)[0])
        if (late := len(rows) - self._sizes[number]) > 0:
            say(f"warning: {self.split.folder}: {late} rows must wait for the next epoch")
        return self._with_records(_spread(rows, int(self._sizes[number])), number)

    def _fetch(self, number: int) -> Future[_Block[T]]:
        return self._planned.fetch(number, self._load, self._kept_blocks)


def _spread[T](rows: list[list[T]], count: int) -> list[list[T]]:
    """Returns the same entries in at least `count` rows, by halving those that have the most."""
    rows = list(rows) or [[]]
    fullest = sorted((-len(row), place) for place, row in enumerate(rows))
    while len(rows) < count:
        _, place = heapq.heappop(fullest)
        half = (len(rows[place]) + 1) // 2
        rows.append(rows[place][half:])
        rows[place] = rows[place][:half]
        for each in (place, len(rows) - 1):
            heapq.heappush(fullest, (-len(rows[each]), each))
    return rows


def dealt_rows[S: PackedSource](
    sources: Sequence[S], weights: Sequence[float], rows: int, seed: int, share: Share
) -> "grain.MapDataset[list[tuple[S, int]]]":
    """Returns this host's rows of each batch, as (source, row).

    A batch is cut into lanes, and each lane walks blocks of its own. So a host plans only the
    blocks of its lanes, however many hosts there are.
    """
    import grain

    width = rows
    if any(source.in_blocks for source in sources):
        width = max(size for size in range(1, _LANE_ROWS + 1) if rows % size == 0)

    def shuffled(number: int, lane: int) -> grain.MapDataset[tuple[S, int]]:
        source = sources[number]
        row_at = source.walk(seed + number, lane, rows // width)
        return grain.MapDataset.range(2**40).map(lambda position: (source, row_at(position)))

    own = [divmod(row, width) for row in share.of(rows)]
    lanes = {
        lane: grain.MapDataset.mix([shuffled(n, lane) for n in range(len(sources))], weights)
        for lane in dict(own)
    }
    steps = grain.MapDataset.range(2**31)
    return steps.map(lambda n: [lanes[lane][n * width + row] for lane, row in own])
