"""Streams an hour in each direction, and compares its end with its start.

    python experiments/checks/one_hour.py runs/quickstart/export/unistream \
        runs/quickstart/corpus/data test-words

The first and the last five minutes hold the same utterances. Times are medians of CPU time.
"""

import argparse
import itertools
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import unistream_jax as us
from unistream_jax.audio.timebase import FRAME_RATE, SAMPLE_RATE
from unistream_jax.data.shards import DataSet
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.protocols import PROTOCOLS


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def watch(name: str, stream: Iterator[float]) -> None:
    """`stream` yields the seconds of audio that each piece of its work covered."""
    log, now, before = [], 0.0, time.process_time()
    for seconds in stream:
        now, busy = now + seconds, time.process_time() - before
        log.append((now, busy / max(seconds, 1e-9) / FRAME_RATE, resident_mb()))
        before = time.process_time()
    clock, per_frame, memory = np.array(log).T
    for label, part in (
        ("from minute 1", (clock > 60) & (clock < 360)),
        ("at the end", clock > now - 300),
    ):
        speed, held = 1000 * np.median(per_frame[part]), memory[part][-("end" in label)]
        print(f"{name}, {label}: {speed:.3f} ms a frame, {held:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "data", "split"):
        parser.add_argument(name)
    options = parser.parse_args()
    model, split = us.load(options.model), DataSet(options.data)[options.split]
    indices, seconds = [], 0.0
    for index in itertools.cycle(range(len(split))):
        if seconds >= 300:
            break
        indices, seconds = [*indices, index], seconds + split.labels[index].seconds
    clips = [split.audio(index) for index in indices]
    texts = [split.labels[n].text for n in indices]
    heard: list[list[str]] = [[] for _ in range(12)]

    def listen() -> Iterator[float]:
        session = model.listen()
        for clip in [*clips * len(heard), None]:
            for word in session.close() if clip is None else session.feed(clip, SAMPLE_RATE):
                heard[min(int(word.end // seconds), len(heard) - 1)].append(word.text)
            if clip is not None:
                yield len(clip) / SAMPLE_RATE

    def speak() -> Iterator[float]:
        session = model.speak((clips[0], SAMPLE_RATE))
        for text in itertools.cycle(texts):
            if session.seconds_spoken >= 3600:
                return
            yield sum(map(len, session.feed(text + " "))) / SAMPLE_RATE

    watch("listen", listen())
    errors = (PROTOCOLS["plain"].errors(" ".join(texts), " ".join(heard[n])) for n in (0, -1))
    print(
        "WER over the first and the last five minutes:",
        *(metrics.scores([x])["wer"] for x in errors),
    )
    watch("speak", speak())


if __name__ == "__main__":
    main()
