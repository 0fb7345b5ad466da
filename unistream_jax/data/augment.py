"""Augments mel magnitudes, keeping word timestamps right, and makes non-speech sounds."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.mel import (
    MEL_BINS,
    MEL_RATE,
    MELS_PER_FRAME,
    clip_mel_magnitudes,
    mel_edges,
)
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.schema import require_range

Mel = Float[np.ndarray, "mels bins"]
_TABLE = 2048  # Samples in one period of a waveform.
_MAX_HARMONICS = 40


class TimedClip(NamedTuple):
    """Mel magnitudes and the words in them, which are None where there is no transcript."""

    mel: Mel
    words: tuple[Word, ...] | None


class Retiming(NamedTuple):
    """A moment `t` of a clip lies at `t / speed + delay` seconds in its augmented copy."""

    speed: float = 1.0
    delay: float = 0.0


@dataclass(frozen=True)
class Augmentation:
    """Random changes to mel magnitudes that keep timestamps right. The defaults change nothing.

    Attributes:
        delay: Whether to delay by part of a frame, which gives the same sound new latents.
        tempo: The largest share by which speech becomes faster or slower.
        warp: The largest share of shift along the mel axis, which imitates another vocal tract.
        gain_db: The largest change in level, in dB.
        colour_db: The standard deviation of a smooth random equaliser, in dB.
        noise: The probability of background noise.
        low_pass: The probability of losing the top of the band, as at a lower sample rate.
        masks: The number of frequency masks, and of time masks.
        reorder: The probability that the words are shuffled.
        early_cut_seconds: How long before their timestamps words are cut apart.
        pause: The probability of a pause at each word boundary.
        speechless: The probability that only the background is left.
        jitter_seconds: The largest error added to each word's end.
        drop_words: The probability that only some of the words are kept.
        telephone: The probability that only about 300 to 3400 Hz is left.
        reverberation: The probability of reverberation that lasts up to a second.
        non_speech: The probability that tones, music or noises replace the speech.
        move_last: The probability that shuffling moves the last word too.
        snap_words: Whether each word is stretched to end with a frame. A word then has the same
            latents wherever it stands, which a small TTS model learns much faster.
    """

    delay: bool = False
    tempo: float = 0.0
    warp: float = 0.0
    gain_db: float = 0.0
    colour_db: float = 0.0
    noise: float = 0.0
    low_pass: float = 0.0
    masks: int = 0
    reorder: float = 0.0
    early_cut_seconds: float = 0.0
    pause: float = 0.0
    speechless: float = 0.0
    jitter_seconds: float = 0.0
    drop_words: float = 0.0
    telephone: float = 0.0
    reverberation: float = 0.0
    non_speech: float = 0.0
    move_last: float = 0.0
    snap_words: bool = False

    def __post_init__(self) -> None:
        require_range(self, 0, 0.5, "tempo", "warp", "jitter_seconds", "early_cut_seconds")
        require_range(
            self, 0, 1, "noise", "low_pass", "reorder", "pause", "speechless", "move_last"
        )
        require_range(self, 0, 1, "drop_words", "telephone", "reverberation", "non_speech")
        require_range(self, 0, 100, "gain_db", "colour_db", "masks")
        if self.snap_words and (self.delay or self.jitter_seconds):
            raise UserError("snap_words would be undone by delay or jitter_seconds")

    @property
    def splices(self) -> bool:
        """Whether it cuts clips apart between their words."""
        return bool(self.reorder or self.pause or self.drop_words)

    def __call__(self, clip: TimedClip, rng: np.random.Generator) -> TimedClip:
        return self.with_retiming(clip, rng)[0]

    def with_retiming(
        self, clip: TimedClip, rng: np.random.Generator
    ) -> tuple[TimedClip, Retiming | None]:
        """Returns an augmented copy, and its timing, or None if the speech was cut or removed."""
        original = clip
        if clip.words and self.splices:
            clip = self._splice(clip.mel, clip.words, rng)
        if rng.random() < self.speechless:
            clip = TimedClip(
                np.zeros((rng.integers(1, 6 * int(MEL_RATE)), MEL_BINS), np.float32), ()
            )
        if _happens(self.non_speech, rng):
            sound = non_speech(int(rng.uniform(0.5, 5) * MEL_RATE), rng)
            sound = np.pad(sound, ((int(rng.integers(40)), int(rng.integers(40))), (0, 0)))
            clip = TimedClip(sound * np.float32(10 ** rng.uniform(-1.7, -0.5)), ())
        speed = 1 + rng.uniform(-self.tempo, self.tempo)
        delay = int(rng.integers(MELS_PER_FRAME)) * self.delay
        if self.snap_words and clip.words:
            mel, words = clip = _snapped(clip.mel, clip.words, speed)
        else:
            mel, words = self._retime(clip, speed, delay, rng)
        if self.warp:
            mel = mel @ _warp_matrix(rng.uniform(-self.warp, self.warp, 3))
        if _happens(self.reverberation, rng):
            mel = _reverberated(mel, rng)
        if rng.random() < self.noise:
            mel = np.hypot(mel, _background(len(mel), float(mel.max()), rng))
        decibels = rng.uniform(-self.gain_db, self.gain_db) + self.colour_db * smooth_curve(rng)
        if rng.random() < self.low_pass:
            decibels -= 12 * np.maximum(np.arange(MEL_BINS) - rng.uniform(50, 78), 0)
        if _happens(self.telephone, rng):
            decibels += _telephone_band(rng)
        if decibels.any():
            mel *= (10 ** (decibels / 20)).astype(np.float32)
        for _ in range(self.masks):
            low, start = rng.integers(MEL_BINS), rng.integers(len(mel))
            band = mel[:, low : low + rng.integers(1, 10)]
            band[:] = band.mean(axis=1, keepdims=True) * rng.uniform(0, 1)
            mel[start : start + rng.integers(5)] = mel[start]
        timing = Retiming(speed, delay / MEL_RATE) if clip is original else None
        return TimedClip(mel, words), timing

    def _splice(self, mel: Mel, words: tuple[Word, ...], rng: np.random.Generator) -> TimedClip:
        """Cuts between words; the silence before the first and after the last stays in place."""
        middles = [(a.end + b.start) / 2 for a, b in itertools.pairwise(words)]
        # A mel frame looks back, so a sound shows about one frame late.
        times = (words[0].start, *middles, words[-1].end)
        early = (max(time - self.early_cut_seconds, 0) for time in times)
        cuts = [min(round(time * MEL_RATE) + 1, len(mel)) for time in early]
        order = np.arange(len(words))
        if rng.random() < self.reorder:
            # The last word is drawn out and falls in pitch, so it mostly stays last. If it always
            # did, TTS would take that sound for the end of the text.
            rng.shuffle(order if _happens(self.move_last, rng) else order[:-1])
        if _happens(self.drop_words, rng):
            # Each ending then follows texts of every length, and TTS learns where to stop.
            order = order[rng.integers(len(order)) :]
        quiet = mel[np.argsort(mel.sum(axis=1))[:4]] * (rng.random() < 0.7)
        pieces, moved = [mel[: cuts[0]]], []
        for index in [*order, None]:
            if rng.random() < self.pause:
                length = int(MEL_RATE * min(rng.exponential(0.6), 3))
                pieces.append(quiet[rng.integers(len(quiet), size=length)])
            if index is not None:
                shift = (sum(map(len, pieces)) - cuts[index]) / MEL_RATE
                word = words[index]
                moved.append(Word(word.text, word.start + shift, word.end + shift))
                pieces.append(mel[cuts[index] : cuts[index + 1]])
        return TimedClip(np.concatenate([*pieces, mel[cuts[-1] :], quiet[:1]]), tuple(moved))

    def _retime(
        self, clip: TimedClip, speed: float, delay: int, rng: np.random.Generator
    ) -> TimedClip:
        """Changes the tempo, delays by part of a frame and pads to whole frames."""
        source = np.arange(0, len(clip.mel) - 0.5, speed).round().astype(int)
        length = delay + len(source)
        mel = np.zeros((length + -length % MELS_PER_FRAME, MEL_BINS), np.float32)
        mel[delay:length] = clip.mel[source] if self.tempo else clip.mel
        if clip.words is None:
            return TimedClip(mel, None)
        words, offset, end = [], delay / MEL_RATE, 0.0
        errors = rng.uniform(-self.jitter_seconds, self.jitter_seconds, len(clip.words))
        for word, error in zip(clip.words, errors.tolist(), strict=True):
            end = max(end, word.end / speed + offset + error)
            words.append(Word(word.text, min(word.start / speed + offset, end), end))
        return TimedClip(mel, tuple(words))


RECORDING_CONDITIONS = Augmentation(
    delay=True,
    tempo=0.12,
    warp=0.04,
    gain_db=20,
    colour_db=3,
    noise=0.4,
    low_pass=0.3,
    reorder=0.6,
    pause=0.06,
    speechless=0.03,
    telephone=0.15,
    reverberation=0.25,
    non_speech=0.12,
)
"""An augmentation with other rooms, microphones, levels and word orders, and non-speech sounds."""


def _happens(chance: float, rng: np.random.Generator) -> bool:
    return bool(chance) and rng.random() < chance


def _snapped(mel: Mel, words: tuple[Word, ...], speed: float) -> TimedClip:
    """Stretches each word, with the pause before it, to the nearest whole number of frames."""
    old = np.array([0, *(word.end * MEL_RATE for word in words)])
    frames = np.maximum(np.round(np.diff(old) / speed / MELS_PER_FRAME), 1)
    new = np.cumsum([0, *frames * MELS_PER_FRAME])
    rest = max(len(mel) - old[-1], 0)
    middles = np.arange(new[-1] + round(rest)) + 0.5
    source = np.interp(middles, [*new, new[-1] + rest], [*old, old[-1] + rest]).astype(int)
    stretched = mel.take(source, axis=0, mode="clip")
    ends = new[1:] / MEL_RATE
    starts = np.interp([word.start * MEL_RATE for word in words], old, new) / MEL_RATE
    times = np.minimum(starts, ends).tolist(), ends.tolist()
    moved = map(Word, (word.text for word in words), *times)
    padding = (0, -len(stretched) % MELS_PER_FRAME), (0, 0)
    return TimedClip(np.pad(stretched, padding), tuple(moved))


def _reverberated(mel: Mel, rng: np.random.Generator) -> Mel:
    """Adds a diffuse tail, whose power falls by 60 dB in 0.2 to 1 s."""
    seconds = rng.uniform(0.2, 1.0)
    kept = 10 ** (-6 / (seconds * MEL_RATE * np.linspace(1, rng.uniform(0.5, 1), MEL_BINS)))
    direct, power = mel**2, np.zeros(MEL_BINS)
    tail = np.empty_like(mel)
    for index, frame in enumerate(direct):
        tail[index] = power = kept * power + (1 - kept) * frame
    wet = 1 / (1 + 10 ** rng.uniform(-1.5, 1))
    ringing = tail * flicker(len(mel), rng) ** 2
    return np.sqrt((1 - wet) * direct + wet * ringing).astype(np.float32)


def _telephone_band(rng: np.random.Generator) -> Float[np.ndarray, " bins"]:
    """Returns the gain in dB of a band-pass filter, gentle or steep."""
    hertz = mel_edges()[1:-1]
    low, high = rng.uniform(100, 400), rng.uniform(3000, 4200)
    order = 2 * 2 ** rng.uniform(1, 4.5)
    return -10 * np.log10(1 + (low / hertz) ** order + (hertz / high) ** order)


def smooth_curve(rng: np.random.Generator) -> Float[np.ndarray, " bins"]:
    return np.interp(np.arange(MEL_BINS), np.linspace(0, MEL_BINS - 1, 6), rng.normal(size=6))


def _warp_matrix(shifts: Float[np.ndarray, " 3"]) -> Float[np.ndarray, "bins bins"]:
    bins = np.arange(MEL_BINS)
    stretch = 1 + np.interp(bins, [0, MEL_BINS / 2, MEL_BINS], (shifts + 2 * shifts[0]) / 3)
    source = np.minimum(bins * stretch, MEL_BINS - 1)
    return np.maximum(1 - np.abs(bins[:, None] - source), 0).astype(np.float32)


def _background(length: int, peak: float, rng: np.random.Generator) -> Mel:
    """Returns hiss of any colour, sometimes with a hum, 30 to 70 dB under the speech's peak."""
    level = (peak or 0.3) * 10 ** rng.uniform(-3.5, -1.5)
    tilt = rng.uniform(-2, 0.3) * np.linspace(0, 1, MEL_BINS) + 0.2 * smooth_curve(rng)
    noise = level * 10**tilt * flicker(length, rng)
    if rng.random() < 0.25:
        noise *= 10 ** rng.uniform(-3, 0)
        noise[:, :8] += level * 10 ** rng.uniform(0, 1.5) * rng.random(8) ** (1 + np.arange(8))
    return noise.astype(np.float32)


def non_speech_samples(count: int, rng: np.random.Generator) -> Samples:
    """Returns a few instruments, or none, over noise of any colour and level."""
    noise = np.fft.rfft(rng.normal(size=count))
    noise = np.fft.irfft(noise * np.arange(1, len(noise) + 1) ** rng.uniform(-1, 0), count)
    samples = _instruments(count, rng)[0] + noise / noise.std() * 10 ** rng.uniform(-4, -0.5)
    return (samples / np.abs(samples).max() * 10 ** rng.uniform(-2, -0.2)).astype(np.float32)


def _instruments(count: int, rng: np.random.Generator) -> tuple[Samples, int]:
    """Returns the sum of some instruments, and their number."""
    samples, pitched = np.zeros(count, np.float32), rng.choice(5, p=[0.15, 0.35, 0.2, 0.15, 0.15])
    for _ in range(pitched):
        samples += _notes(count, rng) * 10 ** rng.uniform(-0.7, 0)
    return samples, pitched


def non_speech(length: int, rng: np.random.Generator) -> Mel:
    """Returns the mel magnitudes of a few instruments and noise sources that play together."""
    samples, pitched = _instruments(int(length / MEL_RATE * SAMPLE_RATE) + 1, rng)
    mel = clip_mel_magnitudes(samples)[:length]
    for _ in range(rng.integers(not pitched, 3)):
        mel = np.hypot(mel, _noises(length, rng) * 10 ** rng.uniform(-2, -0.5))
    return mel / max(mel.max(), 1e-9)


def _events(
    count: int, rate: float, rng: np.random.Generator
) -> tuple[list[slice], Float[np.ndarray, " count"]]:
    """Returns the spans of a rhythm at `rate` steps a second, and its loudness at each step."""
    beat = rate * np.exp(rng.uniform(np.log(0.06), np.log(1.2))) if rng.random() < 0.8 else count
    attack, decay = rate * 10 ** rng.uniform(-3, -0.8), rate * 10 ** rng.uniform(-1.7, 1)
    held, rests = min(rng.uniform(0.3, 1.5), 1), rng.uniform(-0.3, 0.5)
    spans, envelope, start = list[slice](), np.zeros(count, np.float32), 0
    while start < count:
        span = slice(start, min(start + int(beat * rng.choice([1, 1, 1, 2, 4])) + 1, count))
        if not spans or rng.random() > rests:
            time = np.arange(1, int(held * (span.stop - start)) + 1, dtype=np.float32)
            shape = np.minimum(time / attack, 1) * np.exp(-time / decay)
            envelope[start : start + len(time)] = shape * rng.uniform(0.5, 1)
        spans.append(span)
        start = span.stop
    return spans, envelope


def _notes(count: int, rng: np.random.Generator) -> Samples:
    """Returns one instrument's melody, or a beep, a siren or a sweep."""
    spans, envelope = _events(count, SAMPLE_RATE, rng)
    base = 2 ** (rng.uniform(5.7, 10) if rng.random() < 0.75 else rng.uniform(10, 12.7))
    octaves, steps = np.zeros(count, np.float32), rng.choice([0, 7, 12])
    glide = rng.normal() * (rng.random() < 0.3)
    for span in spans:
        slope = glide * np.linspace(-1, 1, span.stop - span.start, dtype=np.float32)
        octaves[span] = rng.integers(-steps, steps + 1) / 12 + slope
    if rng.random() < 0.3:
        wobbles = 10 ** rng.uniform(-0.5, 0.9)
        angles = np.arange(count, dtype=np.float32) * np.float32(2 * np.pi * wobbles / SAMPLE_RATE)
        octaves += np.float32(rng.uniform(0, 0.4) / wobbles) * np.sin(angles)
    hertz = np.minimum(np.float32(base) * np.exp2(octaves), 0.45 * SAMPLE_RATE)
    audible = int(0.5 * SAMPLE_RATE / hertz.max())
    harmonics = np.arange(1, min(int(rng.choice([1, 3, 8, _MAX_HARMONICS])), audible) + 1)
    weights = harmonics ** -rng.uniform(0.5, 2) * 10 ** (
        rng.uniform(0, 0.4) * rng.normal(size=len(harmonics))
    )
    weights[1::2] *= rng.random() < 0.8  # A square wave or a clarinet has no even harmonics.
    period = np.fft.irfft(np.concatenate([[0], weights]), _TABLE).astype(np.float32)
    turns = np.cumsum(hertz, dtype=np.float64) * (_TABLE / SAMPLE_RATE)
    return period[turns.astype(np.int64) % _TABLE] / np.abs(period).max() * envelope


def _noises(length: int, rng: np.random.Generator) -> Mel:
    """Returns bursts of coloured noise, such as drums, knocks, clicks or wind."""
    _, envelope = _events(length, MEL_RATE, rng)
    bins, knots = np.linspace(0, 1, MEL_BINS), rng.integers(2, 9)
    colour = np.interp(bins, np.linspace(0, 1, knots), 0.5 * rng.normal(size=knots))
    colour += rng.uniform(-2.5, 0.5) * bins
    spectrum = 10 ** (colour - colour.max())
    return (envelope[:, None] * spectrum * flicker(length, rng)).astype(np.float32)


def flicker(length: int, rng: np.random.Generator) -> Mel:
    """Returns the random factors by which steady noise varies around its mean spectrum."""
    spread = np.linspace(1.4, 0.5, MEL_BINS)  # Narrow bands average less, so they flicker more.
    return 1 + spread * (rng.random((length, MEL_BINS), np.float32) - 0.5)
