"""The `unistream plan` command."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from unistream_jax.cli.output import local_path


@dataclass(frozen=True, kw_only=True)
class PlanCommand:
    """Show an experiment's sharding, memory and time on some hardware. Needs none of it."""

    experiment: Positional[Path]
    """A Python file that defines experiment()."""
    overrides: Positional[tuple[str, ...]] = ()
    """Settings to change, as in: batch_multiple=4 parallelism.fsdp=8"""
    hardware: str
    """The whole job's accelerators, as in h100, h100x16, a100-80gbx8, v5e-256 or cpu."""
    hosts: int | None = None
    """The number of hosts. By default, as many as the hardware needs."""
    mfu: float = 0.4
    """The model FLOPs utilization that the time assumes, from 0 to 1."""
    compile: FlagCreatePairsOff[bool] = False
    """Compile each step for NVIDIA hardware, and report XLA's figures. Needs the cuda extra."""
    hlo: Path | None = None
    """A folder for each compiled program, as STAGE.hlo. It implies --compile."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""

    def run(self) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # A plan leaves this machine's accelerators alone.
        from unistream_jax.cluster.hardware import parse_hardware
        from unistream_jax.cluster.plan import describe, plan_experiment
        from unistream_jax.recipes.overrides import load_experiment

        hardware = parse_hardware(self.hardware, self.hosts)
        experiment = load_experiment(self.experiment, self.overrides)
        compiles = self.compile or self.hlo is not None
        hlo = self.hlo and local_path(self.hlo)
        plan = plan_experiment(experiment, hardware, self.mfu, compiles, hlo)
        print(json.dumps(asdict(plan)) if self.json else describe(plan))
        plan.require_fit()
