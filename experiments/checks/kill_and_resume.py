"""Kills a run with SIGKILL again and again, and checks that it ends as an undisturbed run does.

    python experiments/checks/kill_and_resume.py experiments/smoke.py --kills 20 --workdir runs/k

Every other kill waits until a checkpoint is being written. A run that finishes is compared bit for
bit, and the remaining kills go to a new one. The exit status is 1 if any run differs or fails.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

_POLL_SECONDS = 0.002


def start(options: argparse.Namespace, workdir: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "unistream_jax", "train", options.experiment]
    with (options.workdir / "log.txt").open("a") as log:
        return subprocess.Popen(
            [*command, "--workdir", workdir, *options.overrides], stdout=log, stderr=log
        )


def saving(workdir: Path) -> set[Path]:
    return set(workdir.glob("*/checkpoints/*.orbax-checkpoint-tmp*"))


def weights(workdir: Path) -> dict[Path, bytes]:
    return {
        path.relative_to(workdir): path.read_bytes() for path in workdir.glob("*/*/*.safetensors")
    }


def wait_for_save(job: subprocess.Popen, workdir: Path) -> None:
    stale = saving(workdir)
    while job.poll() is None and not (now := saving(workdir)) - stale:
        stale &= now
        time.sleep(_POLL_SECONDS)


def finish(job: subprocess.Popen, options: argparse.Namespace) -> None:
    if job.wait():
        sys.exit(f"a run failed; see {options.workdir / 'log.txt'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", help="an experiment file")
    parser.add_argument("overrides", nargs="*", help="its overrides, as name=value")
    parser.add_argument("--workdir", type=Path, required=True, help="a new folder")
    parser.add_argument("--kills", type=int, default=20, help="how often to kill a run")
    parser.add_argument("--seed", type=int, default=0, help="of the kills' timing")
    options = parser.parse_intermixed_args()
    if options.workdir.exists():
        parser.error(f"{options.workdir} already exists")
    options.workdir.mkdir(parents=True)

    started, rng = time.monotonic(), random.Random(options.seed)
    finish(start(options, options.workdir / "undisturbed"), options)
    duration, expected = time.monotonic() - started, weights(options.workdir / "undisturbed")
    kills = in_a_save = runs = 0
    while kills < options.kills:
        workdir = options.workdir / f"killed-{runs}"
        job = start(options, workdir)
        while kills < options.kills:
            if kills % 2:
                time.sleep(rng.uniform(0, duration / 2))
            else:
                wait_for_save(job, workdir)
                time.sleep(rng.uniform(0, 0.02))
            if job.poll() is not None:
                break
            job.kill()
            job.wait()
            kills, in_a_save = kills + 1, in_a_save + bool(saving(workdir))
            job = start(options, workdir)
        finish(job, options)
        runs += 1
        if not expected or weights(workdir) != expected:
            sys.exit(f"{workdir}: the weights differ from the undisturbed run's")
    print(f"{kills} kills, {in_a_save} of which left a half-written checkpoint, in {runs} run(s)")
    print(f"all {len(expected)} models of each run equal the undisturbed run's, bit for bit")


if __name__ == "__main__":
    main()
