"""This project's train step, set up for the train benchmark."""

import functools
import math
import os

import jax
from train_workload import LATENT_NOISE, LAYOUTS, STAGES, Variant, Workload

from unistream_jax.layers.execution import cast_for_inference, compute_dtype
from unistream_jax.train.chips import peak_flops
from unistream_jax.train.config import Training
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer
from unistream_jax.unistream.model import LATENT_STATISTICS, UniStream
from unistream_jax.unistream.objective import UniStreamObjective, batch_work


def prepare(workload: Workload, stage: str, training: Training) -> Variant:
    # As with `parallelism.cpu_devices`: a device for each core is the faster way to use a CPU.
    jax.config.update("jax_num_cpu_devices", math.gcd(workload.rows, len(os.sched_getaffinity(0))))
    tasks, distilled = STAGES[stage]
    on_cpu = jax.default_backend() == "cpu"
    model = UniStream(workload.network, compute_dtype(workload.precision), training.execution)
    device = jax.devices()[0]
    make_teacher = jax.jit(lambda key: cast_for_inference(model.init_params(key), model.dtype))
    teachers = {task: jax.device_get(make_teacher(jax.random.key(1))) for task in distilled}
    windows = {task: layout.window for task, layout in LAYOUTS.items()}
    objective = UniStreamObjective(
        model, windows, LATENT_NOISE, teachers=dict.fromkeys(distilled, model)
    )
    unused = LATENT_STATISTICS + (() if "tts" in tasks else ("diffusion_head/",))
    learner = Learner(
        model.init_params,
        objective,
        {"asr_token_errors": 0.0} if "asr" in tasks else {},
        constants=teachers,
        frozen=lambda name: name.startswith(unused),
    )
    trainer = Trainer(learner, training, devices=jax.devices() if on_cpu else [device])
    batches = [
        trainer.place({task: workload.task(task)[1][n] for task in tasks})
        for n in range(workload.steps)
    ]
    state = trainer.init_state()

    def step(index: int) -> None:
        nonlocal state
        state, _ = trainer.step(state, batches[index])

    flops = sum(
        float(w.flops) for w in map(jax.jit(functools.partial(batch_work, objective)), batches)
    )
    return Variant(
        step,
        wait=lambda: jax.block_until_ready(state),
        device=device.device_kind,
        positions=workload.steps * len(tasks) * workload.rows * workload.row_length,
        peak_bytes=lambda: (device.memory_stats() or {}).get("peak_bytes_in_use"),
        seconds_at_peak=flops / peak_flops(device),
    )
