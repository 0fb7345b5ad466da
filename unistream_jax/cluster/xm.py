"""Runs jobs through XManager's local executor: a work unit for each job, a job for each rank."""

import contextlib
import io
import shutil
from asyncio.subprocess import Process
from collections.abc import Sequence
from types import ModuleType

from unistream_jax.cluster import local
from unistream_jax.cluster.job import Job
from unistream_jax.errors import import_extra
from unistream_jax.progress import say


def xmanager(module: str) -> ModuleType:
    """A module of XManager, ready for use."""
    imported = import_extra(f"xmanager.{module}", "xm", "XManager")
    import_extra("absl.flags", "xm", "XManager").FLAGS.mark_as_parsed()
    return imported


async def run_locally(title: str, jobs: Sequence[Job]) -> int:
    xm, xm_local = xmanager("xm"), xmanager("xm_local")
    experiment = xm_local.create_experiment(experiment_title=title)

    async def start(job: Job) -> list[Process]:
        # XManager starts a shell. `exec` replaces it, so that signals reach the rank itself.
        arguments = [xm.ShellSafeArg("&& exec"), *job.command]
        binary = xm.binary(xm_local.Local.Spec(), shutil.which("true"), args=arguments)
        [executable] = experiment.package([binary])
        executor = xm_local.Local(experimental_stream_output=False)
        ranks = {
            f"rank{rank}": xm.Job(executable, executor, env_vars=variables)
            for rank, variables in enumerate(local.rank_environments(job))
        }
        unit = await experiment.add(xm.JobGroup(**ranks))
        say(f"XManager experiment {experiment.experiment_id}, work unit {unit.work_unit_id}")
        # XManager has no public way to stop a local job or read its exit status, and leaves the
        # other ranks running when one fails. So the launcher takes the processes over.
        handles = unit._local_execution_handles
        processes = [handle.process for handle in handles]
        handles.clear()
        xmanager("xm_local.execution")._local_jobs.clear()
        return processes

    with contextlib.redirect_stdout(io.StringIO()):  # It announces a wait for jobs that have ended.
        async with experiment:
            return await local.run_in_turn(jobs, start)
