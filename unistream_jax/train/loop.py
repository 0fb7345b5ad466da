"""The host's training loop."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import grain
import jax
import numpy as np
from jaxtyping import PyTree

from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import UserError
from unistream_jax.progress import progress_bar, say
from unistream_jax.train.checkpoints import Checkpoints
from unistream_jax.train.optimizer import learning_rate_schedule
from unistream_jax.train.state import TrainState
from unistream_jax.train.summaries import Summaries
from unistream_jax.train.trainer import Trainer


@dataclass(frozen=True)
class Feed:
    """A stage's data. Batch `n` of `training` must depend on `n` alone."""

    training: grain.MapDataset
    seconds_per_batch: float  # Of audio, on average.
    validation: Sequence[PyTree] = ()
    previews: Callable[[PyTree], Mapping[str, Samples]] | None = None  # Parameters to audio.


def train(trainer: Trainer, feed: Feed, folder: Path) -> TrainState:
    """Trains to the last step, from the newest checkpoint in `folder` if there is one."""
    config, name = trainer.config, folder.name
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder / "checkpoints")))
        state, next_batch = checkpoints.restore(trainer.abstract_state) or (trainer.init_state(), 0)
        resumed = int(state.step)
        if resumed:
            say(f"{name}: resuming after step {resumed}")
        summaries = stack.enter_context(contextlib.closing(Summaries(folder, resumed)))
        remaining = feed.training[next_batch : next_batch + config.steps - resumed]
        prefetched = iter(remaining.to_iter_dataset(grain.ReadOptions(1, prefetch_buffer_size=4)))
        stack.callback(prefetched.close)
        show = stack.enter_context(progress_bar(name, config.steps))

        recent: list[dict[str, jax.Array]] = []
        started, note = time.perf_counter(), "compiling"
        for step, batch in enumerate(prefetched, start=resumed + 1):
            show(step - 1, note)
            state, metrics = trainer.step(state, batch)
            recent.append(metrics)
            last = step == config.steps
            validates = last or step % config.validate_every == 0
            saves = last or step % config.checkpoint_every == 0
            logs = validates or saves or step == 1 or step % config.log_every == 0
            # Reading the step before this one keeps the devices busy while the host waits.
            _stop_if_diverged(recent[-1 if logs else max(-2, -len(recent))], trainer, folder)
            if not logs:
                continue
            values = _averaged(jax.device_get(recent))
            speed = len(recent) / (time.perf_counter() - started)
            values["learning_rate"] = float(learning_rate_schedule(config)(step - 1))
            values["steps_per_second"] = speed
            values["audio_seconds_per_second"] = speed * feed.seconds_per_batch
            note = f"loss {values['loss']:.4f}, {speed:.1f} steps/s, "
            note += f"{values['audio_seconds_per_second']:.0f}x real time"
            note += f", {values['skipped']:.0f} skipped" if values["skipped"] else ""
            if validates and feed.validation:
                scores = trainer.validate(state, feed.validation)
                values |= {f"validation/{term}": score for term, score in scores.items()}
                shown = ", ".join(f"{term} {score:.4f}" for term, score in scores.items())
                say(f"{name}: step {step}, validation {shown}")
            summaries.scalars(step, values)
            if validates and feed.previews:
                summaries.audio(step, feed.previews(jax.device_get(state.params)))
            if saves:
                checkpoints.save(state, next_batch + step - resumed)
            recent, started = [], time.perf_counter()
    return state


def _stop_if_diverged(metrics: Mapping[str, jax.Array], trainer: Trainer, folder: Path) -> None:
    if (count := int(metrics["skipped_in_a_row"])) >= trainer.config.max_skipped_in_a_row:
        bad = [name for name, value in metrics.items() if not np.isfinite(value)]
        raise UserError(
            f"{folder}: training stopped after {count} non-finite steps in a row "
            f"(in {', '.join(bad)}); lower the learning rate or check the data"
        )


def _averaged(recent: Sequence[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """Means over the steps that were not skipped."""
    taken = [metrics for metrics in recent if not metrics["skipped_in_a_row"]] or recent
    values = {name: float(np.mean([metrics[name] for metrics in taken])) for name in taken[0]}
    del values["skipped_in_a_row"]
    return values | {"skipped": int(recent[-1]["skipped"])}
