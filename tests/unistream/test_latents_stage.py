"""What the latents stage stores of each split."""

import numpy as np

import unistream_jax as us
from unistream_jax import unistream
from unistream_jax.audio.timebase import FRAME_RATE
from unistream_jax.unistream.feed import read_latents


def test_validation_words_are_snapped_too_and_get_no_other_augmentation(tmp_path):
    tokenizer = us.SpectralConfig(encoder_blocks=0, decoder_blocks=0, fine_blocks=0)

    def latents(name, **settings):
        augmentation = us.Augmentation(snap_words=True, **settings)
        return unistream.LatentsStage(
            name=name, normalize_loudness=True, views=2, augmentation=augmentation
        )

    stages = (
        us.HumCorpusStage(utterances=10),
        unistream.CustomTokenizerStage(model=tokenizer),
        latents("plain"),
        latents("varied", tempo=0.3, gain_db=10),
    )
    run = us.run_experiment(us.Experiment(stages), tmp_path)
    plain, varied = (us.DataSet(run.output(name)) for name in ("plain", "varied"))
    assert [len(varied[split]) for split in ("train", "validation")] == [16, 2]
    for split in ("train", "validation"):
        ends = [word.end * FRAME_RATE for label in varied[split].labels for word in label.words]
        np.testing.assert_allclose(ends, np.round(ends), atol=1e-3)
        same = np.array_equal(read_latents(plain[split], 0), read_latents(varied[split], 0))
        assert same == (split == "validation")
