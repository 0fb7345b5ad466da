"""The host's training loop."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.errors import Preempted, TransientError, UserError, first_line
from unistream_jax.faults import is_transient
from unistream_jax.progress import progress_bar, say
from unistream_jax.train import hosts
from unistream_jax.train.checkpoint_folder import since
from unistream_jax.train.checkpoints import Checkpoints, restore_newest
from unistream_jax.train.feed import Feed
from unistream_jax.train.process import on_sigterm, release_free_memory
from unistream_jax.train.profiler import Profiler, Throughput
from unistream_jax.train.state import TrainState
from unistream_jax.train.step import learning_rate_schedule
from unistream_jax.train.summaries import Summaries
from unistream_jax.train.trainer import Trainer


def train(trainer: Trainer, feed: Feed, folder: Path) -> TrainState:
    """Trains to the last step, from the newest checkpoint in `folder` if there is one.

    Raises:
        Preempted: SIGTERM reached one of the hosts, and the state has been saved.
    """
    saved = folder / "checkpoints"
    state = restore_newest(saved, trainer.abstract_state) or trainer.init_state()
    if resumed := int(state.step):
        say(f"{folder.name}: resuming after step {resumed}")
    # Not an event, whose lock would deadlock if a second signal interrupted the handler.
    notices: list[bool] = []
    checkpoints = Checkpoints(saved, resumed)
    try:
        with on_sigterm(lambda: notices.append(True)), checkpoints:
            state = _Loop(trainer, feed, folder, notices, checkpoints).run(state)
    except OSError as error:
        if is_transient(error):
            raise TransientError(f"{folder}: training stopped ({error})") from None
        raise UserError(
            f"{folder}: training stopped ({error}); once that is put right, the same command "
            f"resumes, and {since(checkpoints.newest_step)}"
        ) from None
    finally:
        trainer.unload_constants()
    if int(state.step) < trainer.config.last_step or not hosts.on_all_hosts(not notices):
        raise Preempted(f"{folder.name}: saved step {int(state.step)}")
    return state


@dataclass(frozen=True)
class _Loop:
    trainer: Trainer
    feed: Feed
    folder: Path
    notices: list[bool]  # One for each SIGTERM so far.
    checkpoints: Checkpoints

    def run(self, state: TrainState) -> TrainState:
        trainer, config, resumed = self.trainer, self.trainer.config, int(state.step)
        with contextlib.ExitStack() as stack:
            summaries = Summaries(self.folder, resumed) if hosts.is_leader() else None
            if summaries:
                stack.callback(summaries.close)
            batches = stack.enter_context(
                self.feed.batches(resumed, config.last_step, trainer.place)
            )
            profiler = Profiler(self.folder, resumed, config.profile_steps)
            stack.callback(profiler.close)
            show = stack.enter_context(progress_bar(self.folder.name, config.last_step, "steps"))

            recent: list[PyTree] = []  # Metrics stay on the devices until they are logged.
            throughput, note = Throughput(trainer.mesh.size), "compiling"
            for step, batch in enumerate(throughput.timed(batches), start=resumed + 1):
                show(step - 1, note)
                with profiler.step(step, state):
                    state, metrics = trainer.step(state, batch)
                # Without this wait the host would run many steps ahead, and stop too late.
                jax.block_until_ready(recent[-1:])
                stops = hosts.reached_stop(bool(self.notices))
                recent.append(metrics)
                last = step == config.last_step
                validates = last or step % config.validate_every == 0
                saves = last or step % config.checkpoint_every == 0
                logs = validates or saves or step == 1 or step % config.log_every == 0
                if logs:
                    values = self._measure(step, jax.device_get(recent), throughput)
                    note = _note(values)
                    self._log(step, values, state if validates else None, summaries)
                if saves or stops:
                    if summaries:
                        summaries.upload()
                    release_free_memory()  # On a CPU, malloc still holds the step's buffers.
                    self.checkpoints.save(state)
                elif logs:
                    self.checkpoints.check(state)
                if last or stops:
                    self.checkpoints.wait(state)
                    break
                if logs:
                    recent = []
                    throughput.restart()
        return state

    def _measure(self, step: int, recent: list[PyTree], throughput: Throughput) -> dict[str, float]:
        config = self.trainer.config
        work = jax.tree.map(lambda *x: float(np.mean(x)), *(m.pop("work", None) for m in recent))
        for metrics in recent:
            if (count := int(metrics["skipped_in_a_row"])) >= config.max_skipped_in_a_row:
                bad = [name for name, value in metrics.items() if not np.isfinite(value)]
                raise UserError(
                    f"{self.folder}: training stopped after {count} non-finite steps in a row "
                    f"(in {', '.join(bad)}); lower the learning rate or check the data"
                )
        rates = throughput.rates(len(recent), work)
        learning_rate = float(learning_rate_schedule(config)(step - 1))
        return _averaged(recent) | {"learning_rate": learning_rate} | rates

    def _log(
        self,
        step: int,
        values: dict[str, float],
        to_validate: TrainState | None,
        summaries: Summaries | None,
    ) -> None:
        if to_validate and self.feed.validation:
            scores = self.trainer.validate(to_validate, self.feed.validation)
            values |= {f"validation/{term}": score for term, score in scores.items()}
            shown = ", ".join(f"{term} {score:.4f}" for term, score in scores.items())
            say(f"{self.folder.name}: step {step}, validation {shown}")
        if summaries:
            summaries.scalars(step, values)
        if to_validate and self.feed.previews:
            params = hosts.gather(to_validate.params)
            try:
                if summaries:
                    summaries.audio(step, self.feed.previews(params))
            except Exception as error:  # Whatever it is, training does not depend on it.
                say(f"warning: {self.folder.name}: no audio preview ({first_line(error)})")


def _note(values: Mapping[str, float]) -> str:
    parts = [f"loss {values['loss']:.4f}", f"{values['steps_per_second']:.1f} steps/s"]
    if "audio_hours_per_hour" in values:
        parts.append(f"{values['audio_hours_per_hour']:.0f}x real time")
    if "mfu" in values:
        parts.append(f"{values['mfu']:.0%} MFU")
    if values["skipped"]:
        parts.append(f"{values['skipped']:.0f} steps skipped")
    return ", ".join(parts)


def _averaged(recent: Sequence[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """Returns means over the steps that were not skipped."""
    taken = [metrics for metrics in recent if not metrics["skipped_in_a_row"]] or recent
    values = {name: float(np.mean([metrics[name] for metrics in taken])) for name in taken[0]}
    del values["skipped_in_a_row"]
    return values | {"skipped": int(recent[-1]["skipped"])}
