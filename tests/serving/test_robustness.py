"""Sessions under threads, interrupts, failures and refusals, on random weights."""

import contextlib
import functools
import itertools
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cyclecodec import toys as codecs
from tests.flashtts import test_session as flash
from tests.unistream import toys
from tests.unistream.test_sessions import CONFIG, NOISE, PARAMS, TEXT, VOICE, model
from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.flashtts.mel_stream import MelStep
from unistream_jax.flashtts.session import FlashTts
from unistream_jax.flashtts.token_step import TokenStep
from unistream_jax.serving.pool import StepLock, signals_deferred
from unistream_jax.text.incoming import IncomingText
from unistream_jax.text.spoken_form import spoken_words
from unistream_jax.unistream.asr_session import AsrStep
from unistream_jax.unistream.layouts import TimeAlignedLayout
from unistream_jax.unistream.session import StreamingModel
from unistream_jax.unistream.tts_step import TtsStep
from unistream_jax.weights.model_folder import ModelFolder

pytestmark = pytest.mark.filterwarnings("ignore::unistream_jax.CutOffWarning")
UNISTREAM = model()
FLASH = FlashTts(ModelFolder(vars(flash.CONFIG), flash.PARAMS, toys.TEXT))
SYSTEMS = ["asr", "tts", "flashtts"]


def new_pool(system):
    if system == "asr":
        return UNISTREAM.listeners(3)
    return (UNISTREAM if system == "tts" else FLASH).speakers(3)


def start(pool, system):
    return pool.listen() if system == "asr" else pool.speak(VOICE if system == "tts" else None)


def stream(system, number):
    if system == "asr":
        return NOISE[999 * number :][: 40_000 + 7000 * number]
    return " ".join(np.random.default_rng(number).choice(TEXT.split(), 5 + number))


def feed(session, piece):
    return session.feed(piece) if isinstance(piece, str) else session.feed(piece, 16000)


def run(pool, system, number):
    session, whole, output = start(pool, system), stream(system, number), []
    size = len(whole) // 5
    for first in range(0, len(whole), size):
        output += feed(session, whole[first : first + size])
    return [*output, *session.close()]


@functools.cache
def alone(system, number):
    return run(new_pool(system), system, number)


def assert_as_alone(output, system, number):
    expected = alone(system, number)
    assert expected
    if system == "asr":
        assert [(w.text, w.emitted) for w in output] == [(w.text, w.emitted) for w in expected]
    else:
        np.testing.assert_allclose(np.concatenate(output), np.concatenate(expected), atol=0.02)


@pytest.mark.parametrize("system", SYSTEMS)
def test_threads_that_share_a_pool_get_what_they_would_alone(system):
    pool, numbers = new_pool(system), [*range(4)] * 6
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            outputs = list(threads.map(functools.partial(run, pool, system), numbers))
    finally:
        sys.setswitchinterval(interval)
    for number, output in zip(numbers, outputs, strict=True):
        assert_as_alone(output, system, number)
    assert pool.free_slots == 3


def test_threads_that_share_a_model_get_what_they_would_alone():
    codec = Codec(codecs.folder(codecs.MEL))

    def work(number):
        voice = NOISE[number % 3 :][:9000], 24000
        UNISTREAM.forget_voices()
        speech = np.concatenate(next(UNISTREAM.synthesize_all([("do re", voice)], 3)).output)
        return np.concatenate([speech, codec.speaker(voice)])

    expected = [work(number) for number in range(3)]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(work, range(12))), expected * 4)


def test_a_waiting_thread_gets_the_lock_before_its_last_holder():
    lock, order = StepLock(), []

    def enter(name):
        with lock(), lock():
            order.append(name)

    with lock():
        (other := threading.Thread(target=enter, args=["waiting"])).start()
        while not lock._turnstile.locked():
            other.join(0.001)
    enter("last holder")
    assert order == ["waiting", "last holder"]


def test_a_deferred_signal_is_handled_once_afterwards_by_its_own_handler():
    events = []
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: events.append("handled"))
    with signals_deferred():
        signal.raise_signal(signal.SIGUSR1)
        events.append("done")
    assert signal.signal(signal.SIGUSR1, before) is handler and events == ["done", "handled"]


@contextlib.contextmanager
def ctrl_c_at(points):
    """Python handles signals as a function starts and after a built-in one; this counts those."""
    count = itertools.count()

    def profile(frame, event, _):
        own = "unistream_jax" in frame.f_code.co_filename
        if own and event in ("call", "c_return") and next(count) in points:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        yield count
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)


def persevere(pool, system, fault, error):
    """Two streams, of which one makes its call again after `error`. Also counts the errors."""
    sessions, whole, output, errors = [start(pool, system) for _ in "ab"], stream(system, 0), [], 0
    other = stream(system, 1)
    sessions[1].put(*([other, 16000] if system == "asr" else [other]))
    with fault:
        for call in (lambda: feed(sessions[0], whole[sessions[0].fed :]), sessions[0].close):
            while True:
                try:
                    for piece in call():
                        output.append(piece)
                    break
                except error:
                    errors += 1
    assert_as_alone(output, system, 0)
    assert_as_alone([*sessions[1].close()], system, 1)
    return errors


@pytest.mark.parametrize("system", SYSTEMS)
def test_ctrl_c_at_any_point_loses_and_repeats_nothing(system):
    pool = new_pool(system)
    persevere(pool, system, contextlib.nullcontext(), KeyboardInterrupt)  # It compiles.
    with ctrl_c_at(()) as count:
        run(pool, system, 0)
    total = next(count)
    points = [*range(0, 12, 2), *np.random.default_rng(0).integers(total // 2, size=30)]
    for point in points:
        assert persevere(pool, system, ctrl_c_at({point}), KeyboardInterrupt) == 1


@pytest.mark.parametrize(
    ("system", "step", "method"),
    [
        ("asr", AsrStep, "__call__"),
        ("asr", jax, "device_get"),
        ("tts", jax, "device_get"),
        ("tts", TtsStep, "prefill"),
        ("tts", TtsStep, "frames"),
        ("flashtts", TokenStep, "begin"),
        ("flashtts", TokenStep, "advance"),
        ("flashtts", MelStep, "__call__"),
    ],
)
def test_a_step_that_failed_runs_again(system, step, method):
    original, calls = getattr(step, method), itertools.count()

    def failing(*arguments):
        if next(calls) in (0, 2, 5):
            raise MemoryError
        return original(*arguments)

    @contextlib.contextmanager
    def fault():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(step, method, failing)
            yield

    assert persevere(new_pool(system), system, fault(), MemoryError)


def test_a_cut_off_warning_that_is_an_error_loses_nothing():
    as_error = warnings.catch_warnings(action="error", category=CutOffWarning)
    assert persevere(new_pool("asr"), "asr", as_error, CutOffWarning)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("interrupted", [False, True])
def test_leaving_a_with_block_frees_the_slot_and_close_gives_the_rest(system, interrupted):
    pool, left = new_pool(system), []
    for number in range(4):  # The last needs a slot that an earlier one has left.
        with contextlib.suppress(KeyboardInterrupt), start(pool, system) as session:
            left.append((session, list(feed(session, stream(system, number)))))
            if interrupted:
                raise KeyboardInterrupt
        assert pool.free_slots == 3
    for number, (session, early) in enumerate(left):
        rest = session.take() if number == 3 else list(session.close())
        assert rest and not list(session.close())
        assert_as_alone(early + rest, system, number)


@pytest.mark.parametrize("system", ["tts", "flashtts"])
def test_a_session_goes_on_after_a_word_that_earlier_pieces_spelled_is_refused(system):
    pool, output = new_pool(system), []
    with pytest.raises(UserError, match="cannot say 'fly'"), start(pool, system) as session:
        for piece in ("do ", "zeb", "ra"):
            output += session.feed(piece)
        with pytest.raises(UserError, match="cannot say 'zebra'"):
            session.feed(" mi ")
        output += session.feed("re fa fly")
    plain = start(pool, system)
    expected = np.concatenate([*plain.feed("do re fa"), *plain.close()])
    np.testing.assert_allclose(np.concatenate([*output, *session.close()]), expected, atol=0.02)


def accepted(pieces):
    text, words, refused = IncomingText(toys.TEXT, "en"), [], []
    for index, piece in enumerate([*pieces, "", ""]):
        try:
            text.feed(piece, words.extend, last=index >= len(pieces))
        except UserError:
            refused.append(index)
    return " ".join(words), refused


@pytest.mark.parametrize(
    ("pieces", "words", "refused"),
    [
        (["do zeb", "ra ", "re"], "do re", [1]),
        (["do re", " zebra mi ", "fa"], "do re fa", [1]),
        (["do f", "ly ", "a re"], "do fa re", [1]),
        (["do re", "d ", " mi"], "do mi", [1]),
        (["do 12 ", "re ", "mi"], "do mi", [1]),
        (["do zebra"], "do", [1]),
        (["do ", "x" * 150, "x" * 150, "re"], "do re", [2]),
        (["do \ud800", " re ", "mi"], "do mi", [1]),
    ],
)
def test_what_a_refusal_drops(pieces, words, refused):
    assert accepted(pieces) == (words, refused)


@given(st.lists(st.sampled_from(["do", " ", "re ", "zeb", "ra", "12", "好", "$", "\n", "x" * 120])))
def test_after_any_text_a_session_refuses_once_more_at_most(pieces):
    words, refused = accepted([*pieces, " mi mi mi mi mi mi mi mi ", "fa do"])
    assert words.endswith("fa do") and max(refused, default=0) <= len(pieces)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("今天天气很好\uff0c我们一起去公园散步吧。然后回家吃饭再看一场电影", 28),
        ("สวัสดีครับ", None),
        ("do - re , mi", 3),
    ],
)
def test_a_session_splits_text_into_the_words_of_training(monkeypatch, text, count):
    blocks, open_block = [], TimeAlignedLayout.open_block
    monkeypatch.setattr(
        TimeAlignedLayout, "open_block", lambda *x: blocks.append(x[3].text) or open_block(*x)
    )
    session = StreamingModel(ModelFolder(vars(CONFIG), PARAMS, flash.TEXT)).speakers(3).speak()
    early = [piece for letter in text for piece in session.feed(letter)]
    assert [*session.close()] and (early or count == 3)
    found, words = blocks[:: len(session._pending)], spoken_words(text)
    blocks.clear()
    tokens = [flash.TEXT.encode_word(word) for word in words]
    toys.TTS.build(toys.VOCAB, tokens, range(1, len(words) + 1), len(words))
    assert found == blocks and len(words) == (count or len(words))


def test_a_click_before_the_voice_changes_nothing():
    voice, codec = np.pad(NOISE[:20_000], (48_000, 0)), Codec(codecs.folder(codecs.MEL))
    clicked = np.r_[np.full(48, 0.99, np.float32), voice]
    one, other = UNISTREAM.synthesize_all([("do re", (x, 24000)) for x in (voice, clicked)], 3)
    np.testing.assert_allclose(np.concatenate(one.output), np.concatenate(other.output), atol=1e-3)
    np.testing.assert_array_equal(codec.speaker((voice, 24000)), codec.speaker((24000, clicked)))


def test_a_very_long_word_is_spread_over_blocks():
    session = StreamingModel(ModelFolder(vars(CONFIG), PARAMS, flash.TEXT)).speakers(3).speak()
    session.put("z" * 190 + " ")
    spoken = session._block.text[: session._block.text.index(toys.NETWORK.special_tokens.lookahead)]
    assert len(spoken) <= 48 and len(spoken) + sum(map(len, session._words)) == 191


def test_audio_comes_in_the_forms_that_libraries_give(tmp_path):
    audio, session = stream("asr", 0), new_pool("asr").listen()
    chunks = np.split(np.stack([audio, audio]), [20_000, 20_010], axis=1)
    words = [word for chunk in chunks for word in session.feed((16000, chunk))]
    assert_as_alone(words + session.close(), "asr", 0)
    write_audio(path := tmp_path / "a.wav", NOISE[:9000])
    samples = read_audio(path)
    expected = UNISTREAM.transcribe(samples, 24000)
    for form in (path, (24000, samples[None]), {"array": samples, "sampling_rate": 24000}):
        assert UNISTREAM.transcribe(form) == expected != []


def test_wrong_arguments_are_refused_with_the_cause_and_the_session_goes_on():
    asr, tts = new_pool("asr").listen(), new_pool("tts").speak(VOICE)
    for call, cause in [
        (lambda: asr.feed(b"\0\0", 16000), "np.frombuffer"),
        (lambda: asr.feed("a.wav", 16000), "samples must be an array"),
        (lambda: asr.feed(NOISE, 16.0), "outside"),
        (lambda: asr.feed(NOISE, None), "whole number"),
        (lambda: asr.feed(np.full(9, np.nan), 8000), "NaN"),
        (lambda: tts.feed(b"do"), "text must be of type str, not bytes"),
        (lambda: tts.feed(["do"]), "text must be of type str, not list"),
        (lambda: UNISTREAM.speak(seed=0.5), "seed must be a whole number"),
        (lambda: FLASH.speak(language=["en"]), "language must be of type str"),
        (lambda: FLASH.speak(sampling=CONFIG.sampling), "of type TokenSampling"),
        (lambda: UNISTREAM.speak(sampling=FLASH.sampling), "of type Sampling"),
        (lambda: UNISTREAM.listeners("8"), "slots must be a whole number"),
        (lambda: Codec(codecs.folder(codecs.MEL)).decode("a.codes"), "of type Encoded"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()
    assert_as_alone(asr.feed(16000.0, stream("asr", 0)) + asr.close(), "asr", 0)
    assert_as_alone([*tts.feed(stream("tts", 0)), *tts.close()], "tts", 0)
    np.testing.assert_array_equal(FLASH.speaker(flash.VOICE.tolist()), flash.VOICE)
