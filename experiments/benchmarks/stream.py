"""Times both streaming sessions of a preset, on random weights.

    python experiments/benchmarks/stream.py --preset tiny
    python experiments/benchmarks/stream.py --preset 1.5b   # a GPU

Random weights decide nothing sensibly, so the work is fixed at a usual speaking rate: two tokens
per block of audio, and six frames per two words. It needs no audio or data library.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from unistream_jax.audio.timebase import FRAME_RATE, SAMPLE_RATE
from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.tts_layouts import TimeAlignedLayout
from unistream_jax.errors import CutOffWarning
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig
from unistream_jax.models.unistream.config import Sampling
from unistream_jax.models.unistream.mean_flow_head import MeanFlowHeadConfig
from unistream_jax.models.unistream.presets import PRESETS
from unistream_jax.streaming.model import StreamingModel
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.model_folder import ModelConfig, ModelFolder

WORDS = ["one", "two", "three"]
FRAMES_PER_WORD = 3


def random_model(options: argparse.Namespace) -> ModelFolder:
    network = PRESETS[options.preset]
    config = ModelConfig(
        SpectralConfig(),
        network,
        AsrLayout(max_block_tokens=2, window=options.window),
        TimeAlignedLayout(max_block_frames=2 * FRAMES_PER_WORD, window=options.window),
        Sampling(steps=options.solver_steps),
        mean_flow_head=MeanFlowHeadConfig(network.head, network.backbone.width),
    )

    def never_stopping(key: jax.Array) -> Any:
        params = config.init_params(key)
        name = "embedding" if network.tied_text_head else "lm_head"
        params["unistream"][name] = params["unistream"][name].at[network.markers.eos :].set(0)
        return params

    params = jax.jit(never_stopping)(jax.random.key(0))
    return ModelFolder(config, jax.device_get(params), TextTokenizer.train(WORDS, 280))


def measure(name: str, stream: Callable[[], Iterator[float]]) -> dict[str, Any]:
    """`stream` yields the seconds of audio that each piece of its work covered."""
    for cold in (True, False):
        started, first, audio = time.perf_counter(), 0.0, 0.0
        for seconds in stream():
            first = first or time.perf_counter() - started
            audio += seconds
        if cold:
            cold_first = first
    elapsed = time.perf_counter() - started
    return {
        "session": name,
        "cold_first_s": round(cold_first, 2),
        "warm_first_ms": round(1000 * first, 1),
        "ms_per_frame": round(1000 * elapsed / audio / FRAME_RATE, 2),
        "real_time_factor": round(elapsed / audio, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    parser.add_argument("--seconds", type=int, default=20, help="of audio in each direction")
    parser.add_argument("--solver-steps", type=int, default=10)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options = parser.parse_args()
    warnings.simplefilter("ignore", CutOffWarning)
    folder = random_model(options)
    model = StreamingModel(folder.without("mean_flow_head"))
    noise = np.random.default_rng(0).normal(0, 0.05, 3 * SAMPLE_RATE).astype(np.float32)

    def listen() -> Iterator[float]:
        session = model.listen()
        for _ in range(options.seconds):
            session.feed(noise[:SAMPLE_RATE], SAMPLE_RATE)
            yield 1.0
        session.close()

    def speak() -> Iterator[float]:
        session = model.speak((noise, SAMPLE_RATE))
        for index in range(round(options.seconds * FRAME_RATE / FRAMES_PER_WORD)):
            for chunk in session.feed(WORDS[index % len(WORDS)] + " "):
                yield len(chunk) / SAMPLE_RATE
        for chunk in session.close():
            yield len(chunk) / SAMPLE_RATE

    device = jax.devices()[0].device_kind
    print(f"{options.preset}, {compute_dtype()}, on {device}")
    results = [measure("listen", listen), measure("speak", speak)]
    del model  # Its memory goes to the next.
    model = StreamingModel(folder)
    model.sampling = Sampling(steps=2)
    results.append(measure("speak, student", speak))
    for row in (results[0].keys(), *(result.values() for result in results)):
        print("".join(f"{value:>18}" for value in row))
    if options.json:
        print(json.dumps({"preset": options.preset, "device": device, "results": results}))


if __name__ == "__main__":
    main()
