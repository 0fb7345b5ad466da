import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import replace

import grain
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.toys import TEXT
from unistream_jax.cyclecodec.presets import paper_codec
from unistream_jax.data.packing import Share
from unistream_jax.errors import TransientError, UserError
from unistream_jax.flashtts.paper import paper_flashtts
from unistream_jax.locations import locate
from unistream_jax.recipes.experiment import DryRun
from unistream_jax.train import workers
from unistream_jax.train import workers as mapped_pickle
from unistream_jax.train.feed import Feed, readers_for
from unistream_jax.unistream.paper import stage_three

STEPS = grain.MapDataset.range(2**31)
# It has no `__main__` guard, so a worker that imported it would start workers in turn.
SCRIPT = """
import multiprocessing, pathlib, signal, sys
import grain, numpy as np
from unistream_jax.train import workers
from unistream_jax.train.feed import Feed

workers._SHARED_MEMORY = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGTERM, lambda *_: None)
feed = Feed(grain.MapDataset.range(99).map(lambda n: np.full(9999, n)), workers=1)
with feed.batches(0, 99, lambda batch: batch) as batches:
    print(multiprocessing.active_children()[0].pid, flush=True)
    input()
    print(sum(next(batches)[0] for _ in range(40)))
"""


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """Stands in for shared memory. Nothing may be left in it, nor any worker."""
    (folder := tmp_path / "memory").mkdir()
    monkeypatch.setattr(workers, "_SHARED_MEMORY", folder)
    environment, children = dict(os.environ), multiprocessing.active_children()
    yield folder
    assert not list(folder.iterdir()) and multiprocessing.active_children() == children
    assert all(os.environ.get(name) == environment.get(name) for name in workers._ENVIRONMENT)


def read(feed, start, stop):
    with feed.batches(start, stop, lambda batch: batch) as batches:
        return list(batches)


@given(st.lists(arrays(st.sampled_from(["f2", "f4", "i8", "?"]), array_shapes(max_side=40))))
def test_arrays_come_back_from_a_mapped_pickle(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "pickle"
    mapped_pickle.dump([values, [x[::2].T for x in values]], path)
    whole, strided = mapped_pickle.load(path)
    path.unlink()
    for given_array, found, part in zip(values, whole, strided, strict=True):
        np.testing.assert_array_equal(found, given_array, strict=True)
        np.testing.assert_array_equal(part, given_array[::2].T, strict=True)


def test_a_pickled_tokenizer_still_reads_a_special_token_as_text(tmp_path):
    mapped_pickle.dump(TEXT, tmp_path / "pickle")
    copy = mapped_pickle.load(tmp_path / "pickle")
    assert copy._bpe.encode_special_tokens and copy.encode_word("do") == TEXT.encode_word("do")


@pytest.mark.parametrize(
    ("count", "chunk_steps", "readers", "start", "stop"), [(2, 4, 3, 6, 23), (3, 1, 2, 5, 7)]
)
def test_workers_give_each_batch_once_and_in_order(
    memory, count, chunk_steps, readers, start, stop
):
    def batch(n):
        described = n, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return np.tile(described, (999, 1))

    feed = Feed(STEPS.map(batch), readers=readers, workers=count, chunk_steps=chunk_steps)
    halved = replace(feed, shrink=lambda x: x[:500], restore=lambda x: np.concatenate([x, x[1:]]))
    found = np.array(read(halved, start, stop))
    steps, processes, hidden = found[:, -1].T
    assert found.shape[1] == 999 and steps.tolist() == list(range(start, stop)) and hidden.all()
    turns = set(zip(steps // chunk_steps % count, processes, strict=True))
    assert len({*processes} - {os.getpid()}) == len(turns) == 2


def test_matrix_products_round_alike_with_and_without_workers(memory):
    def batch(n):
        rng = np.random.default_rng(n)
        return rng.random((333 + 97 * n, 481), "f") @ rng.random((481, 80), "f")

    feed = Feed(STEPS.map(batch))
    np.testing.assert_equal(read(replace(feed, workers=1), 0, 8), read(feed, 0, 8))


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: UserError("a shard is damaged"), UserError, "^a shard is damaged"),
        (lambda: ConnectionError("reset"), TransientError, "^reset"),
        (lambda: Unpicklable("odd", 2), RuntimeError, "odd"),
        (lambda: os._exit(9), UserError, "worker was killed"),
    ],
)
def test_a_fault_in_a_worker_reaches_the_trainer(memory, fault, kind, message):
    def batch(n):
        if n == 12:
            raise fault()
        return np.zeros(9999)

    with pytest.raises(kind, match=message) as caught:
        read(Feed(STEPS.map(batch), workers=1), 0, 99)
    assert caught.type is kind


def test_batches_that_cannot_be_pickled_are_refused(memory):
    numbers = (n for n in range(9))
    with pytest.raises(UserError, match="`jobs` to 0"):
        read(Feed(STEPS.map(lambda n: np.array(next(numbers))), workers=1), 0, 3)


@pytest.mark.parametrize("killed", [False, True])
def test_workers_outlast_a_sigterm_to_the_job_but_never_the_trainer(memory, tmp_path, killed):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    job = subprocess.Popen([sys.executable, script, memory], text=True, **pipes)
    worker = int(job.stdout.readline())
    assert list(memory.iterdir())
    os.kill(worker, signal.SIGTERM)
    job.send_signal(signal.SIGKILL if killed else signal.SIGTERM)
    # The worker shares the pipes, so they close only once it has ended too.
    output, errors = job.communicate("\n", timeout=120)
    assert killed or (output, errors, job.returncode) == (f"{sum(range(40))}\n", "", 0)


@given(st.floats(0, 5), st.integers(1, 10**6), st.integers(1, 300))
def test_workers_keep_the_pace_as_far_as_the_cores_allow(seconds, steps, cores):
    count = (feed := Feed(STEPS)).workers_needed(seconds, steps, cores)
    assert 0 <= count < cores and (not count or seconds * steps >= 30)
    keeps_up = seconds <= count * feed.shortest_step_seconds * 1.001
    assert keeps_up or seconds * steps < 30 or count >= 0.95 * cores - 1


def test_more_readers_serve_only_data_in_a_bucket(tmp_path):
    assert readers_for([tmp_path]) == 1 < readers_for([tmp_path, locate("gs://bucket/data")])


def test_every_paper_stage_takes_workers_on_accelerators_alone(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    feed = Feed(STEPS.map(lambda n: np.zeros(9)))
    for run in map(DryRun, (stage_three(), paper_codec(), paper_flashtts())):
        for stage in run.experiment.training_stages:
            monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
            assert stage._workers(run, feed, Share()) == 0
            monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
            assert 0 < stage._workers(run, feed, Share()) < 64
            assert replace(stage, jobs=0)._workers(run, feed, Share()) == 0
    with pytest.raises(UserError, match=r"vocoder\.jobs must lie in 0"):
        replace(stage, jobs=-1).check(run)
