"""A pretrained encoder as ASR's semantic feature: training must store what a session computes."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import unistream_jax as us
from unistream_jax import unistream
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE
from unistream_jax.data.augment import Retiming
from unistream_jax.speech import semantic_encoder
from unistream_jax.speech.semantic_encoder import ClipProjector, Projected, SemanticEncoderConfig
from unistream_jax.speech.wav2vec2 import Wav2Vec2Config
from unistream_jax.unistream.asr_session import AsrStep
from unistream_jax.unistream.feed import lay_out, read_latents
from unistream_jax.unistream.layouts import Vocabulary

NETWORK = Wav2Vec2Config(
    2, 32, 2, 32, 16, position_kernel=8, position_groups=2, symbols=tuple("_|abc"), separator=1
)
CHUNKING = us.Chunking(20, 14, 30)
ASR = unistream.AsrTask(
    sources=(unistream.Source("asr_latents"),),
    rows=8,
    row_length=128,
    layout=unistream.AsrLayout(frames=3, lookahead=3, window=20),
)


def experiment(source, **encoder):
    tokenizer = us.SpectralConfig(encoder_blocks=0, decoder_blocks=0, fine_blocks=0)
    return us.Experiment(
        (
            us.HumCorpusStage(name="hums", utterances=20),
            unistream.CustomTokenizerStage(data_stage="hums", model=tokenizer),
            unistream.SemanticEncoderStage(
                data_stage="hums", source=str(source), chunking=CHUNKING, **encoder
            ),
            unistream.LatentsStage(
                name="asr_latents",
                data_stage="hums",
                tokenizer="encoder",
                normalize_loudness=False,
                views=4,
                augmentation=us.Augmentation(delay=True, tempo=0.1, speechless=0.3),
            ),
            unistream.UniStreamStage(
                name="asr",
                start="encoder",
                model=unistream.PRESETS["toy"],
                asr=ASR,
                training=us.Training(2),
            ),
        )
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wav2vec2") / "model"
    weights = jax.jit(NETWORK.init_params)(jax.random.key(0))
    us.ModelFolder({"wav2vec2": NETWORK}, {"wav2vec2": weights}).save(folder)
    return folder


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    return us.run_experiment(experiment(source, text_tokens=256), tmp_path_factory.mktemp("run"))


def test_a_session_reads_the_frames_that_training_stored(run, monkeypatch):
    audio, stored = (us.DataSet(run.output(x))["validation"] for x in ("hums", "asr_latents"))
    model, blocks, step = unistream.load(run.output("asr")), [], AsrStep.__call__
    encode = jax.jit(model._asr_step._encode)

    def recorded(self, params, state, block):
        latents, _ = encode(params, state.encoder, block)
        frames = (block.kinds[0] == unistream.Kind.SPEECH).sum()
        blocks.append(np.concatenate(latents, axis=-1)[0, :frames])
        return step(self, params, state, block)

    monkeypatch.setattr(AsrStep, "__call__", recorded)
    for index, size in enumerate((10**6, 777, 3200)):
        samples, session, words = audio.audio(index), model.listen(), []
        blocks.clear()
        with pytest.warns(us.CutOffWarning):  # The model is untrained.
            for start in range(0, len(samples), size):
                words += session.feed(samples[start : start + size], SAMPLE_RATE)
            words += session.close()
        expected = read_latents(stored, index)
        assert np.abs(expected[:, 64:]).max() > 0.3
        np.testing.assert_allclose(np.concatenate(blocks), expected, atol=0.02)
        assert all(x.end <= x.emitted <= len(samples) / SAMPLE_RATE + 1e-3 for x in words)


def test_every_copy_fits_its_label(run):
    model, split = run.model("asr"), us.DataSet(run.output("asr_latents"))["train"]
    vocab, silent = Vocabulary(model.parts["unistream"].special_tokens, model.text), 0
    for index, label in enumerate(split.labels):
        latents = read_latents(split, index)
        assert len(latents) == lay_out(ASR, vocab, label).kinds.count(unistream.Kind.SPEECH)
        silent += not label.words
    assert 0 < silent < len(split)
    assert len(model.text.encode_word("dore")) == 5


@pytest.mark.parametrize("seed", range(8))
def test_features_keep_their_order_and_follow_a_copys_timing(seed):
    rng, config = np.random.default_rng(seed), SemanticEncoderConfig(NETWORK, CHUNKING)
    timing = Retiming(rng.uniform(0.85, 1.15), rng.uniform(0, 0.13))
    index = np.arange(200)
    kept = (rng.random(200) < 0.3) & (index >= CHUNKING.lookahead)
    values = np.repeat(index[:, None], 18, axis=1).astype(np.float32)
    features = config.features(Projected(values, kept), 40, *timing)[:, :126:18]
    assert features[features > 0].tolist() == index[kept].tolist()
    spoken = (index[kept] - CHUNKING.lookahead) * 0.02 / timing.speed + timing.delay
    frames = (spoken + CHUNKING.lookahead * 0.02) * 7.5 - np.nonzero(features)[0]
    assert frames.min() > -0.1 and frames.max() < 1.1


def test_the_resampler_agrees_with_soxr():
    time = np.arange(20 * 480) / SAMPLE_RATE
    samples = sum(0.2 * np.sin(2 * np.pi * hertz * time) for hertz in (220, 3100, 6500, 9500))
    hops = np.pad(samples, (480, 0)).reshape(-1, 480)
    found = (np.hstack([hops[:-1], hops[1:]]) @ semantic_encoder._resampler()).ravel()[32:]
    expected = resample(samples, SAMPLE_RATE, 16_000)[: len(found)]
    np.testing.assert_allclose(found[400:-400], expected[400:-400], atol=2e-3)


def test_hidden_states_are_projected_to_unit_variance(source, tmp_path):
    hidden = experiment(source, layers=1)
    run = us.run_experiment(replace(hidden, stages=hidden.stages[:3]), tmp_path)
    model, split = run.model("encoder"), us.DataSet(run.output("hums"))["train"]
    projector = ClipProjector(model.parts["semantic_encoder"], model.params["semantic_encoder"])
    outputs = projector([split.audio(index) for index in range(len(split))])
    values = np.concatenate([values[kept] for values, kept in outputs])
    assert len(values) >= split.summary.seconds * 50
    np.testing.assert_allclose(np.cov(values, rowvar=False), np.eye(18), atol=0.01)
    assert "layer_1" not in model.params["semantic_encoder"]["network"]


def test_a_frame_depends_on_no_later_chunk(source):
    config = SemanticEncoderConfig(NETWORK.truncated(2), CHUNKING)
    stored = us.ModelFolder.open(source).params["wav2vec2"]
    weights = config.random_projection(jax.random.key(1)) | {"network": stored}
    params = config.inference_weights(weights, "float32")
    samples = np.random.default_rng(0).normal(0, 0.1, (2, 9 * FRAME_SAMPLES)).astype(np.float32)
    samples[1, : 6 * FRAME_SAMPLES] = samples[0, : 6 * FRAME_SAMPLES]
    start, changes = config.start(params, 2), np.zeros((2, 3), bool)
    features = np.asarray(jax.jit(config.encode)(params, start, samples, changes)[0])
    np.testing.assert_allclose(features[0, :6], features[1, :6], atol=1e-5)
    assert np.abs(features[0, 6:] - features[1, 6:]).max(axis=1).min() > 0.01


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("asr", {"asr": replace(ASR, layout=unistream.AsrLayout())}, "multiples of 3"),
        ("asr", {"asr": replace(ASR, layout=unistream.AsrLayout(3, 0))}, "at least 3"),
        ("asr", {"start": "tokenizer"}, "other semantic features"),
        ("asr_latents", {"normalize_loudness": True}, "other semantic features"),
        ("asr_latents", {"augmentation": us.Augmentation(reorder=0.5)}, "cut between words"),
        ("asr_latents", {"augmentation": us.Augmentation(snap_words=True)}, "cut between words"),
        ("encoder", {"chunking": us.Chunking()}, "multiple of 20"),
        ("encoder", {"layers": 3}, r"1\.\.2"),
        ("encoder", {"data_stage": "asr"}, "no earlier stage"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(source, tmp_path, stage, changes, message):
    stages = experiment(source).stages
    stages = tuple(replace(x, **changes) if x.name == stage else x for x in stages)
    with pytest.raises(us.UserError, match=message):
        us.run_experiment(us.Experiment(stages), tmp_path / "run")
    assert not (tmp_path / "run").exists()
