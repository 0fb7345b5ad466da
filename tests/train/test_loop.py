import errno
import json
import shutil
from unittest.mock import DEFAULT, Mock

import chex
import grain
import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from unistream_jax import faults
from unistream_jax.errors import TransientError, UserError
from unistream_jax.losses.term import masked_term
from unistream_jax.train import checkpoint_folder, checkpoints
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.feed import Feed
from unistream_jax.train.loop import train
from unistream_jax.train.state import Learner, TrainState
from unistream_jax.train.summaries import Summaries
from unistream_jax.train.trainer import Trainer

SPEEDS = {"steps_per_second", "input_wait_share"}
# Orbax abandons its other requests when one fails. Only the commands silence what those then raise.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def noisy_regression(params, constants, batch, key):
    error = batch @ params["fit"]["kernel"] - batch + 0.01 * jax.random.normal(key, (4,))
    return {"error": masked_term(error**2, np.ones(error.shape, bool))}


def batch(index):
    return np.random.default_rng(index).normal(size=(8, 4)).astype(np.float32)


def run(folder, make_batch=batch, devices=1, parallelism=Parallelism(), optimizer="adamw"):
    learner = Learner(
        lambda key: {"fit": {"kernel": jax.random.normal(key, (4, 4))}}, noisy_regression
    )
    config = Training(
        30,
        0.6,
        optimizer,
        log_every=2,
        validate_every=15,
        checkpoint_every=7,
        max_skipped_in_a_row=3,
    )
    trainer = Trainer(learner, config, parallelism, devices=jax.devices()[:devices])
    batches = grain.MapDataset.range(1000).map(make_batch)
    feed = Feed(batches, [batch(999)], lambda params: {"tone": np.sin(np.arange(240))})
    return jax.device_get(train(trainer, feed, folder))


def test_a_trace_holds_the_steps_that_were_asked_for(tmp_path):
    learner = Learner(lambda key: {"fit": {"kernel": np.eye(4, dtype="f")}}, noisy_regression)
    trainer = Trainer(learner, Training(9, profile_steps=3), devices=jax.devices()[:1])
    train(trainer, Feed(grain.MapDataset.range(9).map(batch)), tmp_path)
    (file,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert [dict(event.stats)["step_num"] for event in events if event.name == "train"] == [3, 4, 5]
    assert b"train_step)/optimizer/" in file.read_bytes()


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in SPEEDS} for line in lines]


def interrupt(folder, **settings):
    def failing(index):
        if index == 19:
            raise OSError("no data")
        return batch(index)

    with pytest.raises(UserError, match=r"(no data).*only the steps since step 14"):
        run(folder, failing, **settings)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_resumed_equals_uninterrupted(tmp_path, optimizer):
    whole = run(tmp_path / "whole", optimizer=optimizer)
    interrupt(tmp_path / "parts", optimizer=optimizer)
    assert logged(tmp_path / "parts")[-1]["step"] == 18  # Past the checkpoint at 14.
    with (tmp_path / "parts" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    seen = []
    resumed = run(tmp_path / "parts", lambda n: seen.append(n) or batch(n), optimizer=optimizer)
    assert sorted(seen) == list(range(14, 30))
    chex.assert_trees_all_equal(resumed, whole)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert logged(tmp_path / "whole")[-1]["loss"] < logged(tmp_path / "whole")[0]["loss"] / 4


@pytest.mark.parametrize(
    ("before", "after"),
    [(Parallelism(fsdp=4), Parallelism(pmap=True)), (Parallelism(pmap=True), Parallelism(2, 2))],
)
def test_a_run_resumes_on_another_mesh(tmp_path, before, after):
    interrupt(tmp_path / "parts", devices=4, parallelism=before)
    resumed = run(tmp_path / "parts", devices=8, parallelism=after)
    chex.assert_trees_all_close(resumed, run(tmp_path / "whole"), atol=1e-4)


def test_a_lost_connection_is_restartable(tmp_path):
    def failing(index):
        raise ConnectionResetError("no data")

    with pytest.raises(TransientError, match="no data"):
        run(tmp_path, failing)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Steps 28 and 30. The kernel is large enough for a data file of its own."""
    folder, zero = tmp_path_factory.mktemp("finished"), jax.numpy.zeros((), int)
    weights = {"fit/kernel": jax.random.normal(jax.random.key(0), (64, 64))}
    with checkpoints.Checkpoints(folder / "checkpoints", 0) as saved:
        for step in (26, 28, 30):
            saved.save(state := TrainState(zero + step, weights, {}, (), zero, zero))
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    return folder / "checkpoints", state, abstract


def zero_a_stretch(file):
    content = file.read_bytes()
    middle, count = len(content) // 2, len(content) // 50
    file.write_bytes(content[:middle] + bytes(count) + content[middle + count :])


def test_a_checkpoint_whose_values_changed_is_set_aside(finished, tmp_path):
    saved, state, abstract = finished
    other = state._replace(trainable={"fit/kernel": state.trainable["fit/kernel"].at[3].set(0)})
    with checkpoints.Checkpoints(tmp_path / "other", 0) as others:
        others.save(other)
    folder = shutil.copytree(saved, tmp_path / "checkpoints")
    shutil.rmtree(folder / "30/state")
    shutil.copytree(tmp_path / "other/30/state", folder / "30/state")
    assert checkpoints.restore_newest(folder, abstract).step == 28


def test_format_version_1_is_read_and_a_later_one_is_refused(finished, tmp_path):
    saved, state, abstract = finished
    folder = shutil.copytree(saved, tmp_path / "checkpoints")
    header = json.loads((file := folder / "30/position/metadata").read_text())
    assert header.keys() == {"version", "checksum"}
    file.write_text(json.dumps(header | {"version": 1, "next_batch": 30}))
    chex.assert_trees_all_equal(checkpoints.restore_newest(folder, abstract), state)
    file.write_text(json.dumps(header | {"version": 3}))
    with pytest.raises(UserError, match="format version 3; this release reads up to 2"):
        checkpoints.restore_newest(folder, abstract)


def test_a_users_files_among_the_checkpoints_stay(tmp_path):
    interrupt(tmp_path)
    names = "2024", "3/notes.txt", "7/notes.txt", "99/notes.txt", "damaged-14/notes.txt"
    for path in (mine := [tmp_path / "checkpoints" / name for name in names]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (tmp_path / "checkpoints/14/position/metadata").unlink()
    assert run(tmp_path).step == 30
    assert all(path.read_text() == "mine" for path in mine)
    assert checkpoint_folder.saved_steps(tmp_path / "checkpoints") == [30, 28]


def test_a_preview_that_fails_does_not_end_training(tmp_path, capsys):
    learner = Learner(lambda key: {"fit": {"kernel": np.eye(4, dtype="f")}}, noisy_regression)
    trainer = Trainer(learner, Training(4, validate_every=2), devices=jax.devices()[:1])
    previews = Mock(side_effect=[UserError("cannot say '12'"), StopIteration()])
    assert (
        train(trainer, Feed(grain.MapDataset.range(4).map(batch), (), previews), tmp_path).step == 4
    )
    assert "no audio preview (cannot say '12')" in capsys.readouterr().err


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
        lambda file: file.write_bytes(bytes(255 - byte for byte in file.read_bytes())),
        zero_a_stretch,
    ],
    ids=["lost", "emptied", "cut", "garbled", "zeroed"],
)
def test_harm_to_any_file_of_a_checkpoint_is_harmless_or_sets_it_aside(finished, tmp_path, harm):
    saved, state, abstract = finished
    outcomes = set()
    for number, file in enumerate(path for path in saved.glob("30/**/*") if path.is_file()):
        folder = shutil.copytree(saved, tmp_path / str(number))
        harm(folder / file.relative_to(saved))
        restored = checkpoints.restore_newest(folder, abstract)
        assert restored.step == (28 if (folder / "damaged-30").exists() else 30), file
        if restored.step == 30:
            chex.assert_trees_all_equal(restored, state)
        outcomes.add(int(restored.step))
    assert outcomes == {28, 30}


def test_a_save_that_fails_at_its_very_end_is_repeated(finished, tmp_path, monkeypatch):
    _, state, abstract = finished
    commit = Mock(wraps=checkpoint_folder.commit, side_effect=[TimeoutError(), DEFAULT])
    monkeypatch.setattr(checkpoint_folder, "commit", commit)
    with checkpoints.Checkpoints(tmp_path, 0) as saved:
        saved.save(state)
        saved.wait(state)
    assert commit.call_count == 2
    chex.assert_trees_all_equal(checkpoints.restore_newest(tmp_path, abstract), state)


def out_of_device_memory(*_):
    jax.numpy.zeros(2**50, "int8").block_until_ready()


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        (out_of_device_memory, UserError, "RESOURCE_EXHAUSTED"),
        (lambda *_: np.zeros(2**60, "int8"), UserError, "Unable to allocate"),
        (Mock(side_effect=OSError(errno.ESTALE, "Stale handle")), TransientError, "Stale"),
        (Mock(side_effect=PermissionError("Denied")), UserError, "Denied"),
    ],
)
def test_a_fault_that_is_not_damage_leaves_the_checkpoints_alone(
    finished, monkeypatch, fault, kind, cause
):
    saved, _, abstract = finished
    monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_restore", fault)
    with pytest.raises(kind, match=cause):
        checkpoints.restore_newest(saved, abstract)
    assert sorted(path.name for path in saved.iterdir()) == ["28", "30"]


def test_a_checkpoint_of_another_model_is_refused_and_kept(finished):
    saved, _, abstract = finished
    kernel = abstract.trainable["fit/kernel"].update(shape=(4, 5))
    for trainable in ({"fit/kernel": kernel}, {"other": kernel}):
        with pytest.raises(UserError, match="30: cannot be restored"):
            checkpoints.restore_newest(saved, abstract._replace(trainable=trainable))
    assert sorted(path.name for path in saved.iterdir()) == ["28", "30"]


def test_tensorboard_gets_scalars_and_audio(tmp_path):
    run(tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("validation/error")] == [15, 30]
    assert events.Scalars("loss")[-1].value == pytest.approx(logged(tmp_path)[-1]["loss"])
    assert events.Audio("tone")[0].sample_rate == 24000


def test_tensorboard_forgets_the_steps_after_a_resumed_one(tmp_path):
    for resumed, steps in ((0, [1, 2, 3, 4]), (2, [3])):
        summaries = Summaries(tmp_path, resumed)
        for step in steps:
            summaries.scalars(step, {"loss": 10 * resumed + step})
        summaries.close()
    shown = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in shown] == [(1, 1), (2, 2), (3, 23)]


def test_single_bad_steps_are_counted_and_a_run_of_them_stops_training(tmp_path):
    run(tmp_path / "few", lambda n: batch(n) * (np.nan if n in (3, 4, 9) else 1))
    assert logged(tmp_path / "few")[-1]["skipped"] == 3
    with pytest.raises(UserError, match=r"3 non-finite steps in a row \(in error"):
        run(tmp_path / "many", lambda n: batch(n) * (np.nan if n > 8 else 1))


def test_metrics_leave_the_devices_only_when_they_are_logged(tmp_path, monkeypatch):
    reads, step = [], Trainer.step

    class Watched:
        def __init__(self, value):
            self.value = value

        def __array__(self, *_, **__):
            reads.append(int(taken[-1]))
            return np.asarray(self.value)

    def watched_step(trainer, state, batch):
        state, metrics = step(trainer, state, batch)
        taken.append(int(state.step))
        return state, jax.tree.map(Watched, metrics)

    taken = []
    monkeypatch.setattr(Trainer, "step", watched_step)
    run(tmp_path)
    assert sorted(set(reads)) == [line["step"] for line in logged(tmp_path)] != taken
