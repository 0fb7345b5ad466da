"""Times Uni-Stream's sessions beside transformers' VibeVoice, on the same random weights.

    python experiments/benchmarks/stream.py --preset 1.5b
    python experiments/benchmarks/stream.py --preset 1.5b --variants auto --slots 64   # a GPU

Random weights decide nothing sensibly, so the work is fixed at a usual speaking rate: two tokens
for each chunk of four frames, and six frames for two words. The rows are:

    chunk     ASR: encode four frames, prefill them, decode two tokens
    frame     TTS: one frame, with the peer's two guidance branches
    stream    TTS: a frame's share of a stream, with prefill and the paper's three branches
    student   the same with the two-step mean-flow student

Each variant runs in a process of its own.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unistream_jax.audio.timebase import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE
from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import CutOffWarning
from unistream_jax.speech.spectral import SpectralConfig
from unistream_jax.speech.vibevoice import VibeVoiceConfig
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.unistream.check import BLOCK_FRAMES, NOISE, time_speech
from unistream_jax.unistream.config import ModelConfig
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout
from unistream_jax.unistream.model import Sampling
from unistream_jax.unistream.presets import PRESETS
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.unistream.student import MeanFlowHeadConfig
from unistream_jax.weights.model_folder import ModelFolder

OURS = "auto", "float32", "bfloat16", "int8"
PEERS = "torch-float32", "torch-bfloat16", "compiled-float32", "compiled-bfloat16"
ROWS = "chunk", "frame", "stream", "student"
CHUNK_FRAMES, CHUNK_TOKENS = 4, 2


def random_model(options: argparse.Namespace, student: bool = False) -> ModelFolder:
    network, window = PRESETS[options.preset], options.window
    config = ModelConfig(
        VibeVoiceConfig() if options.tokenizer == "vibevoice" else SpectralConfig(),
        network,
        AsrLayout(max_block_tokens=CHUNK_TOKENS, window=window),
        TimeAlignedLayout(max_block_frames=BLOCK_FRAMES, window=window),
        Sampling(steps=2 if student else options.solver_steps),
        mean_flow_head=MeanFlowHeadConfig(network.head, network.backbone.width)
        if student
        else None,
    )
    text = TextTokenizer.train(("one", "two", "three"), 280)
    return ModelFolder.random(vars(config), text, network.special_tokens.eos)


def time_asr(model: StreamingModel, slots: int, chunks: int) -> dict[str, float]:
    pool = model.listeners(slots)
    sessions, durations = [pool.listen() for _ in range(slots)], []
    for frames in [model.config.asr.frames_due(0), *[CHUNK_FRAMES] * chunks]:
        started = time.perf_counter()
        for session in sessions:
            session.put(NOISE[: frames * FRAME_SAMPLES], SAMPLE_RATE)
        pool.step()
        durations.append(time.perf_counter() - started)
    return {"ms": 1000 * float(np.median(durations[1:])), "first_ms": 1000 * durations[0] / slots}


@functools.cache
def bandwidth() -> float:
    """Returns the bytes per second of a product of a large matrix and a vector."""
    matrix, product = jax.numpy.ones((1 << 14, 1 << 13)), jax.jit(lambda a: a @ a[0])
    durations = []
    for _ in range(6):
        started = time.perf_counter()
        product(matrix).block_until_ready()
        durations.append(time.perf_counter() - started)
    return matrix.nbytes / min(durations)


def floor_ms(model: StreamingModel, row: str) -> float:
    """Returns the time to read each weight from memory as often as it is used."""
    uses = {
        "/decoder/": 1,
        "/semantic/": 1,
        "backbone/": 1,
        "/ffn_": model.sampling.steps,
        "modul": 1,
    }
    if row == "chunk":
        uses = {
            "/encoder/": 1,
            "/semantic/": 1,
            "backbone/": 1 + CHUNK_TOKENS,
            "text_head/": 1 + CHUNK_TOKENS,
        }
    leaves = jax.tree.leaves_with_path(model._params)
    weights = ((jax.tree_util.keystr(path, simple=True, separator="/"), x) for path, x in leaves)
    read = sum(
        x.nbytes * next((n for part, n in uses.items() if part in name), 0) for name, x in weights
    )
    return 1000 * read / bandwidth()


@compilation_cache()
def our_rows(options: argparse.Namespace, precision: str) -> list[dict[str, Any]]:
    bandwidth()
    results, model = [], None
    for row in (row for row in ROWS if row in options.rows):
        if model is None or row == "student":
            model = None  # Its memory goes to the next.
            model = StreamingModel(random_model(options, row == "student"), precision=precision)
        sampling = model.sampling
        if row == "frame":
            sampling = replace(sampling, voice_guidance=sampling.text_guidance)
        started = time.perf_counter()
        for count in (1, options.repeats):  # Cold, and then warm.
            cold = time.perf_counter() - started
            if row == "chunk":
                found = time_asr(model, options.slots, count)
            else:
                found = time_speech(model, options.slots, 1 if row == "frame" else count, sampling)
        results.append({"row": row, **found, "floor_ms": floor_ms(model, row), "cold_s": cold})
    return results


def peer_rows(options: argparse.Namespace, variant: str) -> list[dict[str, Any]]:
    import stream_torch

    peer = stream_torch.Peer(options.checkpoint, variant)
    return [
        {
            "row": "chunk",
            "ms": peer.chunk_ms(
                NOISE[: CHUNK_FRAMES * FRAME_SAMPLES], CHUNK_TOKENS, options.repeats
            ),
        },
        {"row": "frame", "ms": peer.frame_ms(options.solver_steps, BLOCK_FRAMES)},
    ]


def run_variants(options: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, *sys.argv[1:], "--checkpoint", f"{scratch}/model"]
        if set(options.variants) & set(PEERS):
            from unistream_jax.weights.import_export import export_to_transformers

            export_to_transformers(random_model(options), Path(scratch, "model"))
        for variant in options.variants:
            try:
                output = subprocess.check_output(
                    [*command, "--only", variant], timeout=options.patience
                )
            except subprocess.SubprocessError as error:
                print(f"{variant}: no figure ({type(error).__name__})")
                continue
            for row in json.loads(output.splitlines()[-1]):
                frames = CHUNK_FRAMES if row["row"] == "chunk" else 1
                row["real_time_factor"] = row["ms"] / 1000 * FRAME_RATE / frames
                results.append({"variant": variant} | row)
                print(
                    *(
                        f"{k} {v:.4g}" if isinstance(v, float) else f"{v:<17}"
                        for k, v in results[-1].items()
                    ),
                    sep="  ",
                    flush=True,
                )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--preset", choices=PRESETS, default="small", help="the model's size")
    parser.add_argument(
        "--tokenizer",
        choices=["vibevoice", "spectral"],
        default="vibevoice",
        help="the speech tokenizer",
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=OURS + PEERS,
        default=[*OURS[1:], *PEERS],
        help="what to time",
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="the workloads")
    parser.add_argument("--slots", type=int, default=1, help="the batch size, in streams")
    parser.add_argument("--repeats", type=int, default=3, help="chunks, and blocks of speech")
    parser.add_argument("--solver-steps", type=int, default=10, help="diffusion steps a frame")
    parser.add_argument(
        "--window", type=int, default=256, help="the attention window, in positions"
    )
    parser.add_argument("--patience", type=int, default=1200, help="seconds for a variant")
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--checkpoint", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", CutOffWarning)
    if options.only:
        print(json.dumps((our_rows if options.only in OURS else peer_rows)(options, options.only)))
        return
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the variants.
    results = run_variants(options)

    def best(row: str, variants: tuple[str, ...]) -> float:
        times = (x["ms"] for x in results if x["row"] == row and x["variant"] in variants)
        return min(times, default=math.nan)

    speedup = min(best(row, PEERS) / best(row, OURS[:3]) for row in ("chunk", "frame"))
    speedup = None if math.isnan(speedup) or options.slots > 1 else round(speedup, 2)
    summary = {"preset": options.preset, "speedup": speedup, "results": results}
    print(json.dumps(summary) if options.json else f"speedup, without int8: {speedup}")


if __name__ == "__main__":
    main()
