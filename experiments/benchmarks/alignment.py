"""Compares the forced aligner's word times with a data set's own.

python experiments/benchmarks/alignment.py runs/quickstart/corpus/data test-words
"""

import argparse

import numpy as np

from unistream_jax.data.shards import DataSet
from unistream_jax.recipes.prepare import WordAligner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a data set whose word times came with its corpus")
    parser.add_argument("split")
    options = parser.parse_args()
    split, aligner, errors = DataSet(options.data)[options.split], WordAligner(), []
    for index, label in enumerate(split.labels):
        if label.words:
            found = aligner(split.audio(index), [word.text for word in label.words])
            pairs = zip(found, label.words, strict=True)
            errors += [(ours.start - true.start, ours.end - true.end) for ours, true in pairs]
    for name, error in zip(("start", "end"), 1000 * np.abs(errors).T, strict=True):
        mean, high = error.mean(), np.percentile(error, 95)
        print(f"{name}: mean error {mean:.0f} ms, 95% within {high:.0f} ms, {len(error)} words")


if __name__ == "__main__":
    main()
