"""`unistream train`"""

from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional


@dataclass(frozen=True, kw_only=True)
class Train:
    """Run an experiment's stages. The same command again resumes."""

    experiment: Positional[Path]
    """A Python file that defines experiment()."""
    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: tts.training.steps=100 parallelism.fsdp=4"""
    workdir: Path
    """Where each stage keeps its checkpoints, logs and output."""
    data: Path | None = None
    """A folder made by `unistream prepare`."""

    def run(self) -> None:
        from unistream_jax.recipes.overrides import load_experiment
        from unistream_jax.recipes.runner import run_experiment

        experiment = load_experiment(self.experiment, self.overrides)
        if self.data:
            experiment = replace(experiment, data=str(self.data))
        run = run_experiment(experiment, self.workdir)
        print(run.output(experiment.stages[-1].name))
