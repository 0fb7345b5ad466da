"""Times the train step of a preset, on random weights and latents.

    python experiments/benchmarks/train.py --preset tiny --rows 8 --row-length 128
    python experiments/benchmarks/train.py --preset 1.5b --rows 2 --row-length 2048   # a GPU

It needs JAX, Flax, Optax and jaxtyping, and no audio or data library.
"""

import argparse
import json
import time
from typing import Any

import jax
import numpy as np

from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.packing import plan_rows
from unistream_jax.data.rows import (
    ACOUSTIC_DIM,
    SEMANTIC_DIM,
    Example,
    Rows,
    RowShape,
    pack_row,
    stack_rows,
)
from unistream_jax.data.sequence import Kind
from unistream_jax.data.tts_layouts import TimeAlignedLayout
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.models.unistream.config import UniStreamConfig
from unistream_jax.models.unistream.model import UniStream, cast_for_inference
from unistream_jax.models.unistream.objective import UniStreamObjective
from unistream_jax.models.unistream.presets import PRESETS
from unistream_jax.train.allocator import reuse_freed_memory
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.state import Learner
from unistream_jax.train.trainer import Trainer

# Each stage's tasks, and which of them have a teacher.
STAGES = {
    "asr": (["asr"], []),
    "tts": (["tts"], []),
    "supervised": (["asr", "tts"], []),
    "tts_teacher": (["asr", "tts"], ["tts"]),
    "both_teachers": (["asr", "tts"], ["asr", "tts"]),
}
FRAMES_PER_WORD = 3


def random_rows(config: UniStreamConfig, task: str, rows: int, length: int) -> Rows:
    """Utterances of up to 40 words, laid out and packed as in training."""
    rng, examples = np.random.default_rng(0), []
    for index in range(max(200, rows * length // 10)):
        count = int(rng.integers(1, np.clip(length // 10, 2, 41)))
        words = rng.integers(config.markers.first, size=(count, 1)).tolist()
        ends = [FRAMES_PER_WORD * (word + 1) for word in range(count)]
        speech = rng.normal(size=(ends[-1], ACOUSTIC_DIM + SEMANTIC_DIM))
        if task == "asr":
            sequence, voice = AsrLayout().build(config.markers, words, ends, len(speech)), None
        else:
            voice = speech[: len(speech) // 2]
            layout = TimeAlignedLayout()
            sequence = layout.build(config.markers, words, ends, len(speech), len(voice))
        examples.append(Example(index, sequence, speech, voice))
    plan = plan_rows([len(example.sequence) for example in examples], length, rng)[:rows]
    chosen = [[examples[index] for index in row] for row in plan]
    needs = [
        np.sum([RowShape.needed(example.sequence, task == "tts") for example in row], axis=0)
        for row in chosen
    ]
    shape = RowShape(length, *map(int, np.max(needs, axis=0)[1:]))
    return stack_rows([pack_row(row, shape) for row in chosen])


def time_stage(stage: str, options: argparse.Namespace) -> dict[str, Any]:
    tasks, taught = STAGES[stage]
    model = UniStream(PRESETS[options.preset], compute_dtype())
    batch = {t: random_rows(model.config, t, options.rows, options.row_length) for t in tasks}
    make_teacher = jax.jit(lambda key: cast_for_inference(model.init_params(key), model.dtype))
    teachers = {task: make_teacher(jax.random.key(1)) for task in taught}
    windows = {"asr": AsrLayout().window, "tts": TimeAlignedLayout().window}
    objective = UniStreamObjective(model, windows, 0.3, teachers=dict.fromkeys(taught, model))
    learner = Learner(model.init_params, objective, {"asr_token_errors": 0.0}, constants=teachers)
    training = Training(1000, optimizer=options.optimizer)
    trainer = Trainer(learner, training, Parallelism(options.fsdp, options.tensor))

    state, durations = trainer.init_state(), []
    for _ in range(options.steps + 2):
        started = time.perf_counter()
        state, _ = jax.block_until_ready(trainer.step(state, batch))
        durations.append(time.perf_counter() - started)
    step = float(np.median(durations[2:]))
    tokens = sum(int(np.sum(rows.segments > 0)) for rows in batch.values())
    frames = sum(int(np.sum(rows.kinds == Kind.SPEECH)) for rows in batch.values())
    return {
        "stage": stage,
        "first_step_s": round(durations[0], 1),
        "step_ms": round(1000 * step, 1),
        "useful_tokens_per_s": round(tokens / step),
        "audio_s_per_s": round(frames / FRAME_RATE / step, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    parser.add_argument("--stages", choices=STAGES, nargs="+", default=list(STAGES))
    parser.add_argument("--rows", type=int, default=8, help="per task and step")
    parser.add_argument("--row-length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--fsdp", type=int, default=1)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options = parser.parse_args()
    reuse_freed_memory()

    device = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print(f"{options.preset}, {compute_dtype()}, on {device}")
    results = []
    for stage in options.stages:
        results.append(time_stage(stage, options))
        if len(results) == 1:
            print("".join(f"{name:>21}" for name in results[0]))
        print("".join(f"{value:>21}" for value in results[-1].values()), flush=True)
    if options.json:
        print(json.dumps({"preset": options.preset, "device": device, "results": results}))


if __name__ == "__main__":
    main()
