"""`gs://` paths, against a stand-in that keeps a bucket in a local folder. No client is reached."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import chex
import pytest
from etils.epath import backend, gpath

from tests import toys
from tests.cluster import packed_experiment
from unistream_jax import locations
from unistream_jax.data import shards
from unistream_jax.errors import UserError
from unistream_jax.folders import is_finished, new_folder
from unistream_jax.locations import locate
from unistream_jax.recipes import work_lock
from unistream_jax.recipes.runner import run_experiment
from unistream_jax.train import checkpoints
from unistream_jax.train.config import Parallelism
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

pytest.importorskip("gcsfs")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    root, local = tmp_path / "cloud", backend.os_backend
    (root / "bucket").mkdir(parents=True)

    def inside(name):
        return str(name).replace("gs://", f"{root}/")

    class Bucket:
        """Like a real one, it needs no parent folders and cannot append."""

        def open(self, path, mode):
            assert "a" not in mode and "+" not in mode
            if "w" in mode:
                Path(inside(path)).parent.mkdir(parents=True, exist_ok=True)
            return local.open(inside(path), mode)

        def __getattr__(self, name):
            def call(*arguments, **options):
                arguments = (inside(x) if isinstance(x, str) else x for x in arguments)
                return getattr(local, name)(*arguments, **options)

            return call

    remote = property(lambda path: Bucket() if locations.is_remote(path) else local)
    monkeypatch.setattr(gpath._GPath, "_backend", remote)
    for module in (shards, checkpoints):  # ArrayRecord and Orbax would open buckets themselves.
        monkeypatch.setattr(module, "native_name", inside)
    monkeypatch.setattr(work_lock, "RENEWAL_SECONDS", 0.05)
    monkeypatch.chdir(tmp_path)
    yield root / "bucket"
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith("gs")] == []


def test_a_run_in_a_bucket_resumes_to_the_same_weights(bucket, tmp_path):
    experiment = replace(packed_experiment.experiment(), parallelism=Parallelism(tensor=2))
    run_experiment(experiment, tmp_path / "local")
    run = run_experiment(experiment, "gs://bucket/run")
    assert str(run.output("fit")) == "gs://bucket/run/fit/model"
    locations.remove_folder(run.folder("fit") / "checkpoints/60")
    (bucket / "run/fit/model/UNFINISHED").touch()
    run_experiment(experiment, "gs://bucket/run")
    weights = "fit/model/model.safetensors"
    assert (bucket / "run" / weights).read_bytes() == (tmp_path / "local" / weights).read_bytes()
    lines = (bucket / "run/fit/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 61))
    assert list(bucket.glob("run/fit/events.*")) and not (bucket / "run/.lock").exists()


def test_a_model_folder_in_a_bucket_is_whole_or_refused(bucket):
    config, folder = ModelConfig(toys.SPECTRAL), locate("gs://bucket/model")
    with pytest.raises(KeyboardInterrupt), new_folder(folder):
        raise KeyboardInterrupt
    assert not is_finished(folder)
    with pytest.raises(UserError, match="not written to its end"):
        ModelFolder.open(folder)
    saved = ModelFolder(config, toys.random_weights(config.init_params), toys.TEXT)
    saved.save(folder)
    chex.assert_trees_all_equal(ModelFolder.open(folder).params, saved.params)
    with pytest.raises(UserError, match="already exists"):
        saved.save(folder)


def test_one_of_two_jobs_gets_the_lease_and_a_dead_jobs_lease_ends(bucket, monkeypatch):
    monkeypatch.setattr(work_lock, "RENEWAL_SECONDS", 0.3)
    workdir, outcomes, both_tried = locate("gs://bucket/run"), [], threading.Barrier(2)

    def job():
        try:
            with work_lock.locked(workdir):
                outcomes.append("ran")
                with pytest.raises(UserError, match="another run"), work_lock.locked(workdir):
                    outcomes.append("a later job ran too")
                both_tried.wait(10)
        except UserError:
            outcomes.append("refused")
            both_tried.wait(10)

    (bucket / "run").mkdir()
    (bucket / "run/.lock").write_text("killed 7")
    jobs = [threading.Thread(target=job) for _ in range(2)]
    for action in ("start", "join"):
        for thread in jobs:
            getattr(thread, action)()
    assert sorted(outcomes) == ["ran", "refused"]


def test_other_urls_are_refused():
    for name in ("s3://bucket/run", Path("gs://bucket/run")):
        with pytest.raises(UserError, match="neither a local path nor a gs:// one"):
            locate(name)
