"""Measures training: its throughput, and an XProf trace of some steps."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
from jaxtyping import PyTree

from unistream_jax.locations import copy_file, is_remote, scratch_folder
from unistream_jax.losses.work import Work
from unistream_jax.progress import say
from unistream_jax.train import hosts
from unistream_jax.train.chips import peak_flops

_WARMUP_STEPS = 2  # They compile the step and fill the input queue.


class Throughput:
    """Measures the time since `restart`."""

    def __init__(self, devices: int) -> None:
        device = jax.local_devices()[0]  # A host's CPU devices share its cores.
        self._peak = peak_flops(device) * (
            jax.process_count() if device.platform == "cpu" else devices
        )
        self.restart()

    def restart(self) -> None:
        self._started, self._waited = time.perf_counter(), 0.0

    def timed[T](self, batches: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def rates(self, steps: int, work: Work | None) -> dict[str, float]:
        """Returns the speed metrics. `work` is that of an average step."""
        seconds = time.perf_counter() - self._started
        speed = steps / seconds
        rates = {"steps_per_second": speed, "input_wait_share": self._waited / seconds}
        if work:
            rates["audio_hours_per_hour"] = work.audio_seconds * speed
        if work and work.positions:
            rates["useful_tokens_per_second"] = work.tokens * speed
            rates["padding_share"] = 1 - work.tokens / work.positions
            rates["mfu"] = work.flops * speed / self._peak
        return rates


class Profiler:
    """Traces `steps` steps of a run on the first host, into the stage's TensorBoard folder."""

    def __init__(self, folder: Path, resumed_step: int, steps: int) -> None:
        first = resumed_step + _WARMUP_STEPS + 1
        self._steps = range(first, first + steps * hosts.is_leader())
        self._folder, self._local = folder, folder
        self._tracing = False

    @contextlib.contextmanager
    def step(self, step: int, state: PyTree) -> Iterator[None]:
        """`state` is the result of the step before. A trace starts and ends with idle devices."""
        if self._tracing != (step in self._steps):
            jax.block_until_ready(state)
            self.close() if self._tracing else self._start()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield

    def _start(self) -> None:
        if is_remote(self._folder):
            self._local = scratch_folder()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing Python's calls would slow the host down.
        jax.profiler.start_trace(self._local, profiler_options=options)
        self._tracing = True

    def close(self) -> None:
        if not self._tracing:
            return
        self._tracing = False
        jax.profiler.stop_trace()
        for file in self._local.rglob("*.*") if is_remote(self._folder) else ():
            copy_file(file, self._folder / file.relative_to(self._local))
        say(f"{self._folder.name}: recorded a trace; view it with: xprof --logdir {self._folder}")
