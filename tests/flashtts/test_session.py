"""FlashTTS's sessions, on random weights."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import chi2

from tests.toys import random_weights
from unistream_jax.audio.mel import TYPICAL_LOG_MEL
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.flashtts.batches import Sentence, TrackLayout, pack_tracks, text_tokens
from unistream_jax.flashtts.config import DefaultSpeaker, ModelConfig
from unistream_jax.flashtts.mel_stream import MelStream, block_noise
from unistream_jax.flashtts.model import MtpHeadsConfig, TokenSampling, TrackModel, TrackModelConfig
from unistream_jax.flashtts.session import FlashTts
from unistream_jax.flashtts.token_step import Text
from unistream_jax.flashtts.token_stream import TokenStream
from unistream_jax.flashtts.token_to_mel import Conditions, TokenToMel, TokenToMelConfig
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.losses import mean_flow
from unistream_jax.serving.tts import TtsRequest
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.weights.model_folder import ModelFolder

pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
TEXT = TextTokenizer(TextTokenizer.train(["do", "re", "mi", "fa"], 280)._bpe)
LAYOUT = TrackLayout(codes=4, speaker_features=3, languages=("en", "zh"), max_text_tokens=48)
VOICE = np.array([1, -2, 0.5], np.float32)
CONFIG = ModelConfig(
    flashtts=TrackModelConfig(TransformerConfig(1, 16, 2, 1, 16), LAYOUT, vocabulary=TEXT.size),
    draft_heads=MtpHeadsConfig(3, 16, 16),
    token_to_mel=TokenToMelConfig(3, 16, 2, 4, 16, 4, 4, (1, 2), 1, "clean", 4, 3, distilled=True),
    token_sampling=TokenSampling(temperature=1.3, top_k=4, top_p=0.9, repeat_window=2),
    default_speaker=DefaultSpeaker((1.0, 0.0, 0.0)),
)
PARAMS = random_weights(ModelFolder(vars(CONFIG)).init_params)
PARAMS["flashtts"]["speech_lm_head"] *= 0.8
PARAMS["flashtts"]["embedding"] *= 8
MODEL = FlashTts(ModelFolder(vars(CONFIG), PARAMS, TEXT))
LONG = "do re mi fa fa mi do re " * 5


def token_stream(model=MODEL, language="en", **changes):
    batch = model.token_batch(1, replace(model.sampling, **changes))
    stream = TokenStream(batch.step, TEXT, VOICE, LAYOUT.language_row(language), 0)

    def take(wanted):
        batch.fill({0: stream}, wanted)
        taken, stream.tokens = stream.tokens, []
        return taken

    return stream, take


def tokens(text, model=MODEL, language="en", **changes):
    stream, take = token_stream(model, language, **changes)
    stream.text.feed(text)
    stream.text.close()
    return sum(iter(lambda: take(7), []), []), stream.drafting  # noqa: RUF017


def test_greedy_drafting_gives_the_plain_decoders_tokens_which_are_the_teacher_forced_ones():
    text = "do re mi fa do do mi"
    (plain, alone), (drafted, counts) = (tokens(text, temperature=0, heads=n) for n in (0, 3))
    assert drafted == plain and len(set(plain)) > 1 and len(plain) >= 14
    assert 0 < counts.accepted[0] < counts.checked[0] and counts.passes < alone.passes

    row = pack_tracks([Sentence(np.array(plain), text_tokens(TEXT, text), 1, VOICE)], LAYOUT, 200)
    model = TrackModel(CONFIG.flashtts).with_params(PARAMS["flashtts"])
    forced = jax.jit(lambda x: model.speech_logits(model.hidden_states(x)))
    logits = forced(jax.tree.map(lambda x: x[None], row))[0, 1 : len(plain) + 1]
    assert logits[:, :-1].argmax(axis=-1).tolist() == plain


def test_hidden_states_are_those_that_predict_the_generated_tokens():
    text, greedy = LONG * 2, replace(MODEL.sampling, temperature=0)  # It takes two segments.
    (last,) = MODEL.hidden_states(text, VOICE, language="en", sampling=greedy)
    model = TrackModel(CONFIG.flashtts).with_params(PARAMS["flashtts"])
    logits = model.speech_logits(model.backbone.norm(last))[0, :, :-1]
    best, chosen = logits.max(axis=-1), tokens(text, temperature=0)[0]
    np.testing.assert_allclose(logits[np.arange(len(best)), np.array(chosen)], best, atol=1e-4)
    assert MODEL.hidden_states(text, seed=3)[0].shape == (
        1,
        len(MODEL.synthesize(text, seed=3)) // 960,
        16,
    )
    assert MODEL.hidden_states(" ... ")[0].shape == (1, 0, 16)


@functools.cache
def openings(heads, verification="exact"):
    """How often each run of tokens 2 to 4 comes up, through the whole cached decoder."""
    sampling = replace(MODEL.sampling, heads=heads, verification=verification)
    batch, count = MODEL.token_batch(1, sampling), 3000
    step, params, ones = batch.step, batch._params, np.ones(count, np.int32)
    one = step.begin(params, step.idle(1), 0, VOICE)
    state = jax.tree.map(lambda x: x.repeat(count, axis=int(x.ndim == 5)), one)
    words = np.tile([*text_tokens(TEXT, "mi"), *[-1] * 48], (count, 1))
    seeds = np.arange(count, dtype=np.uint32) + count * heads
    text = Text(words, ones, ones > 0, ones, seeds, 0 * ones)
    progress = step.advance(params, state, text, 4 * ones).progress
    runs = np.where(np.arange(1, 4) < progress.length[:, None], progress.tokens[:, 1:4], 4)
    return np.bincount(runs @ [25, 5, 1], minlength=125)


def chance_of_one_distribution(one, other):
    common = one + other >= 20
    one, other = (np.append(x[common], x[~common].sum() + 1) for x in (one, other))
    assert len(one) > 20
    return chi2.sf(((one - other) ** 2 / (one + other)).sum(), len(one) - 1)


def test_exact_verification_keeps_the_distribution_and_the_rank_rule_does_not():
    assert chance_of_one_distribution(openings(0), openings(3)) > 0.01
    assert chance_of_one_distribution(openings(0), openings(3, "top_k")) < 1e-6


@pytest.mark.parametrize(("distilled", "steps"), [(True, 2), (False, 3)])
def test_streamed_mel_equals_offline(distilled, steps):
    network = replace(CONFIG.token_to_mel, distilled=distilled)
    model = FlashTts(ModelFolder(vars(CONFIG) | {"token_to_mel": network}, PARAMS, TEXT))
    codes = np.random.default_rng(0).integers(4, size=52)
    batch, stream = model.mel_batch(2, TokenSampling(steps=steps)), MelStream(VOICE, np.uint32(5))
    blocks = [codes[start : start + 6] for start in range(0, 54 + 6 * steps, 6)]
    streamed = np.concatenate([batch.feed({1: (stream, block)})[1] for block in blocks])

    given = Conditions(np.pad(codes, (0, 2))[None], np.arange(54)[None] < 52, VOICE[None])

    def evaluate(z, r, t, _):
        times = r.reshape(1, 1, 1), t.reshape(1, 1, 1)
        return (
            z,
            TokenToMel(network).velocity(PARAMS["token_to_mel"], z, *times, given, guided=True),
            None,
        )

    noise = np.concatenate([block_noise(np.uint32(5), block) for block in range(9)])[None]
    offline = mean_flow.sample(evaluate, noise, steps)[0][0, :52].reshape(-1, 80)
    np.testing.assert_allclose(streamed, offline + TYPICAL_LOG_MEL, atol=2e-4)
    assert not stream.pending


def test_the_mean_flow_targets_derivative_matches_finite_differences():
    rng = np.random.default_rng(0)
    given = Conditions(rng.integers(4, size=(1, 12)), np.ones((1, 12), bool), VOICE[None])
    (z, v), (r, t) = rng.normal(size=(2, 1, 12, 240)), np.array([0.2, 0.7]).reshape(2, 1, 1, 1)

    @jax.jit
    def velocity(z, r, t):
        return TokenToMel(CONFIG.token_to_mel).velocity(PARAMS["token_to_mel"], z, r, t, given)

    _, target = mean_flow.mean_flow_target(velocity, z, v, r, t)
    slope = (velocity(z + 1e-3 * v, r, t + 1e-3) - velocity(z - 1e-3 * v, r, t - 1e-3)) / 2e-3
    assert np.abs(target - (v - 0.5 * slope)).max() < 0.01 * np.abs(slope).max()


@pytest.mark.parametrize("text", [LONG * 2, "你好世界。do 再见" * 3], ids=["spaced", "unspaced"])
def test_the_audio_is_the_same_in_any_pieces_and_starts_before_the_end(text):
    whole, rng = MODEL.synthesize(text, VOICE), np.random.default_rng(0)
    for size in (1, 9):
        session, early, start = MODEL.speak(VOICE), [], 0
        while start < len(text):
            early += session.feed(text[start : (start := start + rng.integers(1, size + 1))])
        np.testing.assert_array_equal(np.concatenate([*early, *session.close()]), whole)
        assert early and session.seconds_spoken == len(whole) / 24000
    parts = session.latency
    assert parts.first_token + parts.language_model + parts.decoder == pytest.approx(
        parts.first_packet
    )


class MelAsAudio:
    """Phase reconstruction would magnify the rounding that differs between batch sizes."""

    def feed(self, log_mel):
        return log_mel.ravel() / 100

    def close(self):
        return np.zeros(0)


def test_streams_in_one_batch_get_what_they_would_alone(monkeypatch, compilations):
    monkeypatch.setattr(MODEL, "player", MelAsAudio)
    rng = np.random.default_rng(0)
    requests = [
        TtsRequest(
            LONG[: rng.integers(2, 120)] * (1 + n % 2), rng.normal(size=3), ("en", "zh")[n % 2]
        )
        for n in range(9)
    ]
    alone = [MODEL.synthesize(x.text, x.voice, language=x.language) for x in requests]
    MODEL.warm_up(3)
    compilations.clear()
    pool = MODEL.speakers(3)
    with pool.speak() as abandoned:
        next(abandoned.feed(LONG))
    together = pool.serve(  # Text in pieces, so that some streams stall while others run.
        (functools.partial(pool.speak, x.voice, language=x.language), zip(x.text, strict=True))
        for x in requests
    )
    for result, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(np.concatenate(result.output), expected, atol=1e-5)
    assert pool.free_slots == 3 and not compilations


def test_decoding_starts_on_the_first_token_and_waits_for_late_text():
    stream, take = token_stream()
    assert take(99) == []
    stream.text.feed("do ")
    assert len(take(99)) == 1 and take(99) == []
    stream.text.feed("re mi fa do re mi fa do ")
    assert 5 <= len(take(99)) <= 8 and take(99) == []


def test_text_that_never_ends_is_spoken_as_it_comes_in_bounded_memory(compilations):
    MODEL.warm_up()
    session, spoken = MODEL.speak(VOICE), []
    compilations.clear()
    for _ in range(8):
        spoken.append(sum(map(len, session.feed(LONG + "do re mi fa do re mi fa "))))
        assert len(session.tokens.text.segments) <= 1
    assert min(spoken) > 0 and not compilations


def test_empty_text_late_text_and_an_unknown_language():
    assert len(MODEL.synthesize("")) == len(MODEL.synthesize(" ... ")) == 0
    session = MODEL.speak()
    session.feed("do")
    assert [*session.close()] and not [*session.close()]
    with pytest.raises(UserError, match="session is closed"):
        session.feed("re")
    with pytest.raises(UserError, match="unknown language 'fr'; this model has en, zh"):
        MODEL.speak(language="fr")
    assert tokens(LONG, language="zh_CN")[0] == tokens(LONG, language="zh")[0] != tokens(LONG)[0]


def test_a_model_that_never_stops_is_cut_off_and_says_so():
    bias = np.array([0, 0, 0, 0, -99], "f")
    model = FlashTts(
        ModelFolder(
            vars(CONFIG), PARAMS | {"flashtts": PARAMS["flashtts"] | {"speech_bias": bias}}, TEXT
        )
    )
    session = model.speak(VOICE)
    with pytest.warns(CutOffWarning):
        samples = sum(map(len, [*session.feed("do re"), *session.close()]))
    assert (session.drafting.tokens, samples, session.cut_offs) == (65, 65 * 960, 1)


def test_a_voice_can_be_a_vector_in_a_file_but_never_a_pickle(tmp_path):
    np.save(tmp_path / "v.npy", VOICE[None])
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    np.testing.assert_array_equal(MODEL.speaker(tmp_path / "v.npy"), VOICE)
    for voice, cause in [
        (tmp_path / "pickled.npy", "no array of numbers"),
        (np.ones(24000), "is 3 finite floats"),
        ((np.ones(24000), 24000), "has no speaker encoder"),
    ]:
        with pytest.raises(UserError, match=cause):
            MODEL.speak(voice)
