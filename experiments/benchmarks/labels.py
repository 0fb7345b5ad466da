"""Each aligner's and the merge's boundary error, and the vote's WER on seeded errors.

    python experiments/benchmarks/labels.py runs/quickstart/corpus/data test-words \
        facebook/wav2vec2-base-960h openai/whisper-base runs/aligner/aligner/model

The data set's word timestamps must be true ones. Weights and biases are fitted on its
validation split.
"""

import argparse
import random

import jiwer
import numpy as np

from unistream_jax.corpus.label_sources import Clips, open_label_source
from unistream_jax.corpus.labeller import fit_error_models
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.labels.merge import merge
from unistream_jax.labels.timing import Timing
from unistream_jax.labels.vote import vote

ERROR_RATES = 0.05, 0.10, 0.15


def boundary_errors(data: DataSet, split: Split, names: list[str]) -> None:
    sources = [open_label_source(name) for name in names]
    fitted = fit_error_models(sources, data)
    clips = Clips(list(split.labels), [split.audio(index) for index in range(len(split))])
    transcripts = [label.text.split() for label in clips.labels]
    found = [source.times(clips, transcripts) for source in sources]
    true = np.array([(word.start, word.end) for label in clips.labels for word in label.words])

    def errors(chosen: list[int], fit: bool) -> str:
        times = []
        for index, label in enumerate(clips.labels):
            timed = [n for n in chosen if isinstance(found[n][index], Timing)]
            models = [fitted[names[n]] if fit else sources[n].error_model for n in timed]
            times.append(merge([found[n][index] for n in timed], models, label.seconds).times)
        start, end = 1000 * np.abs(np.concatenate(times) - true).mean(axis=0)
        return f"{(start + end) / 2:.1f} ms (starts {start:.1f} ms, ends {end:.1f} ms)"

    print(f"Mean boundary error over {len(true)} words")
    rows = {name: [n] for n, name in enumerate(names)} | {"merged": [*range(len(names))]}
    for name, chosen in rows.items():
        print(f"  {name}: {errors(chosen, False)}; fitted {errors(chosen, True)}")
    print(*fitted.items(), sep="\n")


def vote_errors(split: Split) -> None:
    truths, rng = [label.text.split() for label in split.labels], random.Random(0)
    vocabulary = sorted({word for words in truths for word in words})

    def garbled(words: list[str], rate: float) -> list[str]:
        wrong = ((word, rng.choice(vocabulary)) for word in words)
        fates = ([[word], [], [other], [word, other]] for word, other in wrong)
        return [x for each in fates for x in rng.choices(each, [3 / rate - 3, 1, 1, 1])[0]]

    sources = [[garbled(words, rate) for words in truths] for rate in ERROR_RATES]
    voted = [vote(*three).words for three in zip(*sources, strict=True)]
    rates = (jiwer.wer([*map(" ".join, truths)], [*map(" ".join, x)]) for x in (*sources, voted))
    print("WER of three garbled sources, and of their vote:", *(f"{rate:.1%}" for rate in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a data set with true word timestamps")
    parser.add_argument("split", help="the split to measure")
    parser.add_argument("aligners", nargs="*", help="as for `unistream label --times`")
    options = parser.parse_args()
    data = DataSet(options.data)
    vote_errors(data[options.split])
    if options.aligners:
        boundary_errors(data, data[options.split], options.aligners)


if __name__ == "__main__":
    main()
