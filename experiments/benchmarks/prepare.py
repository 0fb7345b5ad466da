"""Times `unistream prepare` beside lhotse, from audio files to shards of 24 kHz FLAC.

    pip install lhotse
    python experiments/benchmarks/prepare.py LibriSpeech/train-clean-5

Both are whole commands with the same cores, soxr and FLAC encoder. lhotse lists the files, then
writes Shar archives; both its parallel and its serial listing are tried. CPU time includes workers.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RATE = 24_000
CORES = len(os.sched_getaffinity(0))

if os.environ.get("PEER"):  # At the top level, since lhotse's workers import this file.
    import soxr
    from lhotse import CutSet, RecordingSet, SupervisionSegment, SupervisionSet
    from lhotse.augmentation import Resample

    @dataclass
    class Soxr(Resample):
        def __post_init__(self) -> None:
            pass

        def __call__(self, samples: Any, *_: Any, **__: Any) -> Any:
            return soxr.resample(samples.T, self.source_sampling_rate, RATE).T


def peer(source: Path, out: Path, listing_jobs: int) -> None:
    suffix = next(p.suffix for p in source.rglob("*-*-*.*"))
    recordings = RecordingSet.from_dir(
        source, f"*{suffix}", listing_jobs, force_opus_sampling_rate=None
    )
    lines = (line for path in source.rglob("*.trans.txt") for line in path.read_text().splitlines())
    texts = dict(line.split(maxsplit=1) for line in lines)
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(r.id, r.id, 0, r.duration, text=texts[r.id], speaker=r.id.split("-")[0])
        for r in recordings
    )
    cuts = CutSet.from_manifests(recordings, supervisions).resample(RATE).to_eager()
    for cut in cuts:
        cut.recording.transforms = [Soxr(16_000, RATE).to_dict()]
    cuts.to_shar(out, {"recording": "flac"}, -(-len(cuts) // (2 * CORES)), num_jobs=CORES)


def timed(*command: Any, **variables: str) -> tuple[float, float]:
    """Returns the wall-clock and CPU seconds of a command."""
    with tempfile.TemporaryDirectory() as out:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        started, words = time.perf_counter(), [sys.executable, *map(str, command), "--out", out]
        subprocess.run(words, check=True, env=os.environ | variables, stdout=subprocess.DEVNULL)
        spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return time.perf_counter() - started, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a folder in LibriSpeech's layout")
    parser.add_argument(
        "--listing-jobs", type=int, nargs="+", default=[1, CORES], help="for lhotse"
    )
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.out:
        return peer(options.source, options.out, *options.listing_jobs)
    ours, our_cpu = timed(
        "-m", "unistream_jax", "prepare", options.source, "--format=librispeech", "--no-align"
    )
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"unistream: {ours:.1f} s, {our_cpu:.1f} s of CPU, on {CORES} cores")
    print(f"its largest process: {memory:.2f} GB")
    for jobs in options.listing_jobs:
        seconds, cpu = timed(__file__, options.source, "--listing-jobs", jobs, PEER="1")
        print(f"lhotse, listing with {jobs}: {seconds:.1f} s, {seconds / ours:.2f} times as long")
        print(f"its CPU time: {cpu:.1f} s, {cpu / our_cpu:.2f} times as much")
    return None


if __name__ == "__main__":
    main()
