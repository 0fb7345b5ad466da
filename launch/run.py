"""Runs an experiment here or submits it to a cluster. See docs/clusters.md.

python launch/run.py experiments/smoke.py --xm --workdir runs/smoke --hosts 2
"""

import sys

import tyro

from unistream_jax.cli.main import reported
from unistream_jax.cluster.options import Launch
from unistream_jax.errors import UserError


def main() -> int:
    flags = (tyro.conf.FlagCreatePairsOff,)
    launch, unknown = tyro.cli(Launch, return_unknown_args=True, config=flags)
    if unknown:
        raise UserError(f"no option '{unknown[0]}'; overrides have the form name=value")
    import jax  # Late, so that help does not wait for it.

    from unistream_jax.cluster.launcher import run_launch

    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the job.
    return run_launch(launch)


if __name__ == "__main__":
    sys.exit(reported(main))
