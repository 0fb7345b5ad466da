"""The `unistream train` command."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from unistream_jax.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Train:
    """Run an experiment's stages. The same command again resumes."""

    experiment: Positional[Path]
    """A Python file that defines experiment()."""
    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: tts.training.steps=100 parallelism.fsdp=4"""
    workdir: str
    """Where each stage keeps its checkpoints, logs and output. It may be a gs:// path."""
    data: str | None = None
    """A folder made by `unistream prepare`."""

    def run(self) -> None:
        from unistream_jax.cluster.membership import join_settings
        from unistream_jax.recipes.overrides import load_experiment
        from unistream_jax.recipes.runner import run_experiment
        from unistream_jax.train import hosts
        from unistream_jax.train.allocator import prepare_process

        prepare_process()
        settings = join_settings(os.environ, hosts.has_tpus())
        # Joined first: an experiment file may start JAX, after which it would be too late.
        with hosts.joined(**settings) if settings else contextlib.nullcontext():
            data = [f"data={self.data}"] if self.data else []
            if data and any(x.startswith("data=") and x not in data for x in self.overrides):
                raise UserError("--data and data= name two data sets; give one")
            experiment = load_experiment(self.experiment, [*self.overrides, *data])
            run = run_experiment(experiment, self.workdir)
            if hosts.is_leader():
                print(run.output(experiment.stages[-1].name))
