"""Times CycleCodec's waveform GAN step beside the same networks in PyTorch, on random audio.

    python experiments/benchmarks/gan.py   # a CPU: a quarter of each width
    python experiments/benchmarks/gan.py --narrowing 1 --rows 20 --frames 50   # a GPU

Up to 26 frames, both sides compute the same function, and their first losses agree.
It needs no audio or data library.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

from unistream_jax.audio.mel import HOP
from unistream_jax.cyclecodec.batches import SpeakerCrops
from unistream_jax.cyclecodec.model import CodecConfig, CycleCodec
from unistream_jax.cyclecodec.networks import WaveformNetworks
from unistream_jax.cyclecodec.objective import CodecObjective
from unistream_jax.layers.discriminators import WaveformDiscriminators
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.losses.adversarial import GanLosses
from unistream_jax.train.config import gan_training
from unistream_jax.train.process import tune_allocators
from unistream_jax.train.trainer import Trainer

VARIANTS = ("jax", "torch-eager", "torch-compile")


def prepare(variant: str, options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    width = 512 // options.narrowing
    codec = CodecConfig(WaveformNetworks(width), code_width=width, crop_frames=options.frames)
    discriminators = WaveformDiscriminators(width=32 // options.narrowing)
    crops = np.random.default_rng(0).normal(0, 0.07, (2, options.rows, options.frames, HOP))
    batch = SpeakerCrops(*crops.astype(np.float32), np.arange(options.rows, dtype=np.int32) // 2)
    objective = CodecObjective(
        CycleCodec(codec, compute_dtype()), GanLosses(discriminators, compute_dtype())
    )
    rng = np.random.default_rng(0)

    def random(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("scale", "usage"):
            return np.full(leaf.shape, 0.6, np.float32)
        return rng.normal(0, leaf.shape[-1] ** -0.5 / 4, leaf.shape).astype(np.float32)

    params = jax.tree.map_with_path(
        random, jax.eval_shape(lambda: objective.init(jax.random.key(0)))
    )
    if variant != "jax":
        import gan_torch

        return gan_torch.prepare(codec, discriminators, params, batch, variant == "torch-compile")
    trainer = Trainer(objective.learner(params), gan_training(1000))
    state, placed = trainer.init_state(), trainer.place(batch)

    def step() -> dict[str, Any]:
        nonlocal state
        state, metrics = trainer.step(state, placed)
        return jax.device_get(metrics)

    return step


def measure(variant: str, options: argparse.Namespace) -> dict[str, Any]:
    tune_allocators()  # It helps both sides.
    if variant != "jax":
        jax.config.update("jax_platforms", "cpu")  # The peer gets the whole GPU.
    step, started = prepare(variant, options), time.perf_counter()
    first, _ = step(), step()
    warm = time.perf_counter()
    for _ in range(options.steps):
        step()
    return {
        "variant": variant,
        "warm_up_s": round(warm - started, 1),
        "step_ms": round(1000 * (time.perf_counter() - warm) / options.steps),
        **{
            name: round(float(first[name]), 4)
            for name in ("mel", "feature_matching", "discriminators/loss")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--narrowing", type=int, choices=[1, 2, 4, 8, 16], default=4, help="divides widths"
    )
    parser.add_argument("--rows", type=int, default=8, help="the batch size, in crops")
    parser.add_argument("--frames", type=int, default=24, help="a crop's length, at 75 a second")
    parser.add_argument("--steps", type=int, default=3, help="the number of timed steps")
    parser.add_argument(
        "--variants", choices=VARIANTS, nargs="+", default=VARIANTS, help="what to time"
    )
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options, rows = parser.parse_args(), []
    for variant in options.variants:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(measure, variant, options).result())
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell:>20}" for cell in cells))
    times = {row["variant"]: row["step_ms"] for row in rows}
    ours = times.pop("jax", None)
    speedup = round(min(times.values()) / ours, 2) if ours and times else None
    print(
        json.dumps({"results": rows, "speedup": speedup}) if options.json else f"speedup {speedup}x"
    )


if __name__ == "__main__":
    main()
