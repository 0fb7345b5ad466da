from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from unistream_jax.audio.harmonics import find_pitch
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.cyclecodec.batches import CodecSampler, SpeakerPerturbation
from unistream_jax.data.packing import Share
from unistream_jax.data.speaker_crops import SpeakerSampler, clip_frames
from unistream_jax.recipes.corpus_stages import store_utterances


def test_every_speaker_has_two_rows_and_hosts_share_one_batch(tmp_path):
    corpus = [replace(x, speaker=str(n % 5), words=None) for n, x in enumerate(hum_corpus(8, 0))]
    split = store_utterances(corpus, tmp_path / "data")["train"]
    assert split.labels[0].words is None and split.labels[0].text == corpus[0].text
    sampler = CodecSampler(split, 40, True, SpeakerPerturbation(2, 3), SpeakerPerturbation(1, 1))
    for step in range(5):
        whole = sampler.batch(8, (0, step))
        assert sorted(np.bincount(whole.speakers, minlength=5)) == [0, 2, 2, 2, 2]
        halves = [sampler.batch(8, (0, step), Share((host,), 2)) for host in (0, 1)]
        chex.assert_trees_all_equal(whole, jax.tree.map(lambda *x: np.concatenate(x), *halves))
    assert np.abs(whole.perturbed - whole.speech).mean() > 0.01
    plain, shared = (
        kind(split, 40, True).batch(8, (0, 0)) for kind in (CodecSampler, SpeakerSampler)
    )
    np.testing.assert_array_equal(plain.speech, shared)


@pytest.mark.parametrize("hertz", [120, 180, 290])
def test_the_pitch_is_found_with_or_without_a_perturbation(hertz):
    tone = 0.1 * ((np.arange(4000) * hertz / 24000) % 1 - 0.5).astype("f")
    log_mel = clip_frames(tone, on_mel=True)[2:-2]
    pitch, voicing = find_pitch(
        np.stack([log_mel, SpeakerPerturbation(3, 3)(log_mel, np.random.default_rng(0))])
    )
    assert np.abs(pitch - np.log2(hertz / 160)).max() < 0.05 and voicing.min() > 0.5
