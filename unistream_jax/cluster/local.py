"""Runs jobs on this machine, one after another, with a process for each host."""

import asyncio
import contextlib
import io
import os
import shutil
import signal
import socket
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable, Sequence

from unistream_jax.cluster import job as shell
from unistream_jax.cluster.job import RESTARTABLE, SECONDS_TO_SAVE, STOPPED, Job, xmanager
from unistream_jax.cluster.membership import Membership
from unistream_jax.cluster.options import Launch
from unistream_jax.progress import say

Start = Callable[[Job], Awaitable[list[Process]]]
"""Starts a job's ranks, each in a session of its own, so that only the launcher gets Ctrl-C."""

# Saving takes every rank, so once one has failed the others only need time to say what they saw.
_SECONDS_AFTER_FAILURE = 10


def rank_environments(job: Job) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = job.hardware.hosts
    return [
        {**job.environment, **Membership(coordinator, hosts, rank).environment()}
        for rank in range(hosts)
    ]


def describe(job: Job, launch: Launch) -> str:
    """Returns a shell command for each rank."""
    return "\n".join(
        shell.join(["env", *(f"{name}={value}" for name, value in variables.items()), *job.command])
        for variables in rank_environments(job)
    )


async def start_in_place(job: Job) -> list[Process]:
    return [
        await asyncio.create_subprocess_exec(
            *job.command, env=os.environ | variables, start_new_session=True
        )
        for variables in rank_environments(job)
    ]


async def run_in_turn(jobs: Sequence[Job], start: Start) -> int:
    """Returns the first failure's exit status. A failed job does not hold up the rest."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    first_failure = 0
    for index, job in enumerate(jobs, start=1):
        if len(jobs) > 1:
            say(f"point {index} of {len(jobs)}: {job.workdir}")
        ranks = await start(job)
        stopping = asyncio.create_task(_stop_on_signal(ranks, signals))
        status = await _wait_for(ranks)
        if received := stopping.done() and stopping.result():
            return 128 + received
        stopping.cancel()
        if status and (status != 1 or len(jobs) > 1):  # Status 1 comes with its own message.
            say(f"{job.workdir}: ended with exit status {status}")
        first_failure = first_failure or status
    return first_failure


async def _stop_on_signal(ranks: list[Process], signals: asyncio.Queue[int]) -> int:
    received = await signals.get()
    _terminate(ranks)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, _kill, ranks)
    with contextlib.suppress(OSError):  # After SIGHUP there is no terminal to write to.
        say("stopping once the run has saved; Ctrl-C stops it at once")
    return received


async def _wait_for(ranks: list[Process]) -> int:
    """Waits for every rank, and ends the others when one fails."""
    failures: list[int] = []
    for ending in asyncio.as_completed([rank.wait() for rank in ranks]):
        if code := await ending:
            failures.append(code if code > 0 else 128 - code)
            patience = SECONDS_TO_SAVE if code == STOPPED else _SECONDS_AFTER_FAILURE
            asyncio.get_running_loop().call_later(patience, _kill, ranks)
    # A lost peer is an effect; report the cause.
    return min(failures, key=lambda status: status in RESTARTABLE, default=0)


def _terminate(ranks: list[Process]) -> None:
    for rank in ranks:
        if rank.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGTERM)


def _kill(ranks: list[Process]) -> None:
    """Kills the ranks, and their data workers with them."""
    for rank in ranks:
        if rank.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)


async def run_through_xmanager(title: str, jobs: Sequence[Job]) -> int:
    """Uses XManager's local executor, with a work unit for each job and a job for each rank."""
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
            for rank, variables in enumerate(rank_environments(job))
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
            return await run_in_turn(jobs, start)
