import numpy as np

from tests.data.test_augment import word_in
from tests.toys import TEXT
from unistream_jax.audio.mel import expand
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.data.augment import Augmentation
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.unistream.tokenizer_objective import MelRows


def test_tokenizer_rows_are_labelled_with_what_they_hold(tmp_path):
    split = store_utterances(hum_corpus(10, 0), tmp_path / "data")["train"]
    rows, rng = MelRows(split, TEXT, frames=12), np.random.default_rng(0)
    for _ in range(30):
        row = rows.labelled(Augmentation(), rng)
        assert row.counts > 0 and row.labels[: row.counts].tolist() == [c for c in row.ended if c]
        for frame in np.flatnonzero(row.ended):
            word = word_in(expand(row.log_mel[frame * 10 - 14]))
            assert TEXT.decode_words([row.ended[frame] - 1]) == [word]
