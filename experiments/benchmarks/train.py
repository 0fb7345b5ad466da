"""Times Uni-Stream's train steps beside the same steps in PyTorch, on random weights and latents.

    python experiments/benchmarks/train.py                       # a CPU: the reduced size
    python experiments/benchmarks/train.py --preset 1.5b --rows 6 --stages both_teachers   # a GPU

One variant can run alone and add its rows to a table:

    python experiments/benchmarks/train.py --variants torch-compile --results rows.jsonl

It needs no audio or data library. The peer needs PyTorch, and a transformers that has VibeVoice.
"""

import argparse
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from train_workload import SIZES, STAGES, Workload

from unistream_jax.layers.execution import AttentionKernel, Remat
from unistream_jax.train.config import Training
from unistream_jax.train.process import tune_allocators

VARIANTS = ("jax", "torch-eager", "torch-compile")
COLUMNS = (
    "stage",
    "variant",
    "warm_up_s",
    "step_ms",
    "tokens_per_s",
    "padding",
    "mfu",
    "peak_gb",
    "speedup",
)
Row = dict[str, Any]


def measure(variant: str, stage: str, workload: Workload, training: Training) -> Row:
    tune_allocators()  # It helps both sides.
    if variant == "jax":
        import train_jax

        run = train_jax.prepare(workload, stage, training)
    else:
        import train_torch

        run = train_torch.prepare(workload, stage, compiled=variant == "torch-compile")

    def timed(steps: range | list[int]) -> float:
        started = time.perf_counter()
        for index in steps:
            run.step(index)
        run.wait()
        return time.perf_counter() - started

    # A compiled peer may specialise on any bucket, so it meets them all before the clock starts.
    every_step = range(workload.steps)
    warm_up = timed(every_step if variant == "torch-compile" else [0, workload.steps - 1])
    seconds, tokens = timed(every_step), workload.tokens(stage)
    peak_bytes = run.peak_bytes() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "workload": asdict(workload),
        "device": run.device,
        "stage": stage,
        "variant": variant,
        "warm_up_s": round(warm_up, 1),
        "step_ms": round(1000 * seconds / workload.steps),
        "tokens_per_s": round(tokens / seconds),
        "padding": round(1 - tokens / run.positions, 3),
        "mfu": run.seconds_at_peak and round(run.seconds_at_peak / seconds, 3),
        "peak_gb": round(peak_bytes / 1e9, 1),
    }


def with_speedups(rows: list[Row]) -> list[Row]:
    """Returns the newest row of each stage and variant. `speedup` is over the faster peer."""
    newest = list({(row["stage"], row["variant"]): row for row in rows}.values())
    for row in (row for row in newest if row["variant"] == "jax"):
        peers = [other for other in newest if other["stage"] == row["stage"] and other is not row]
        ratios = [row["tokens_per_s"] / peer["tokens_per_s"] for peer in peers]
        row["speedup"] = round(min(ratios), 2) if peers else None
        for peer, ratio in zip(peers, ratios, strict=True):  # The useful FLOPs are the same.
            peer["mfu"] = round(row["mfu"] / ratio, 3)
    return sorted(
        newest, key=lambda row: (list(STAGES).index(row["stage"]), VARIANTS.index(row["variant"]))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=SIZES, default="reduced", help="the model's size")
    parser.add_argument(
        "--stages",
        choices=STAGES,
        nargs="+",
        default=["asr", "tts", "both_teachers"],
        help="the objectives to time",
    )
    parser.add_argument(
        "--variants", choices=VARIANTS, nargs="+", default=VARIANTS, help="what to time"
    )
    parser.add_argument("--rows", type=int, default=2, help="each task's batch size")
    parser.add_argument("--row-length", type=int, default=1024, help="positions in a row")
    parser.add_argument("--steps", type=int, default=16, help="timed steps, and the peer's buckets")
    parser.add_argument(
        "--precision",
        choices=["auto", "float32", "bfloat16"],
        default="auto",
        help="of the activations",
    )
    parser.add_argument(
        "--remat", choices=get_args(Remat), default="matmuls", help="what JAX recomputes"
    )
    parser.add_argument(
        "--attention",
        choices=get_args(AttentionKernel),
        default="auto",
        help="JAX's attention kernel",
    )
    parser.add_argument("--results", type=Path, help="a file of rows to add to and to show")
    parser.add_argument("--json", action="store_true", help="end on one JSON line")
    options = parser.parse_args()
    workload = Workload(
        options.preset, options.rows, options.row_length, options.steps, options.precision
    )
    training = Training(1000, remat=options.remat, attention=options.attention)

    rows: list[Row] = []
    if options.results and options.results.exists():
        earlier = map(json.loads, filter(str.strip, options.results.read_text().splitlines()))
        rows = [row for row in earlier if row["workload"] == asdict(workload)]
    for stage in options.stages:
        for variant in options.variants:
            # A process each, so that one library's memory and threads do not weigh on the next.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(measure, variant, stage, workload, training).result())
            if options.results:
                with options.results.open("a") as file:
                    file.write(json.dumps(rows[-1]) + "\n")
    rows = with_speedups([row for row in rows if row["device"] == rows[-1]["device"]])
    print(f"{workload}, on {rows[0]['device']}")
    for cells in (COLUMNS, *([row.get(name) for name in COLUMNS] for row in rows)):
        print("".join(f"{'' if cell is None else cell:>14}" for cell in cells))
    if options.json:
        speedup = min(filter(None, (row.get("speedup") for row in rows)), default=None)
        print(json.dumps({"results": rows, "speedup": speedup}))


if __name__ == "__main__":
    main()
