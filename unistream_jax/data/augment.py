"""Augmentation of mel magnitudes that keeps word times right."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.mel import MEL_BINS, MEL_RATE, MELS_PER_FRAME, mel_edges
from unistream_jax.data.non_speech import flicker, non_speech
from unistream_jax.data.utterance import Word
from unistream_jax.schema import require_range

Mel = Float[np.ndarray, "mels bins"]


class TimedClip(NamedTuple):
    """Mel magnitudes and the words in them; None where there is no transcript."""

    mel: Mel
    words: tuple[Word, ...] | None


@dataclass(frozen=True)
class Augmentation:
    """Each setting's default changes nothing."""

    delay: bool = False  # By part of a frame, which gives the same sound new latents.
    tempo: float = 0.0  # Up to this share faster or slower.
    warp: float = 0.0  # Up to this share of shift along the mel axis, like another vocal tract.
    gain_db: float = 0.0  # Up to this much louder or quieter.
    colour_db: float = 0.0  # The spread of a smooth random equaliser.
    noise: float = 0.0  # The chance of background noise.
    low_pass: float = 0.0  # The chance of losing the top of the band, as at a lower sample rate.
    masks: int = 0  # This many bands and moments are blurred out.
    reorder: float = 0.0  # The chance that the words are shuffled.
    early_cut_seconds: float = 0.0  # Words are cut apart this much before their times.
    pause: float = 0.0  # The chance of a pause at each word boundary.
    speechless: float = 0.0  # The chance that only the background is left.
    jitter_seconds: float = 0.0  # Up to this much error in each word's end.
    drop_words: float = 0.0  # The chance that only some of the words are kept.
    telephone: float = 0.0  # The chance that only about 300 to 3400 Hz is left.
    reverberation: float = 0.0  # The chance of a room that rings for up to a second.
    non_speech: float = 0.0  # The chance that tones, music or noises replace the speech.
    move_last: float = 0.0  # The chance that shuffling moves the last word too.

    def __post_init__(self) -> None:
        require_range(self, 0, 0.5, "tempo", "warp", "jitter_seconds", "early_cut_seconds")
        require_range(
            self, 0, 1, "noise", "low_pass", "reorder", "pause", "speechless", "move_last"
        )
        require_range(self, 0, 1, "drop_words", "telephone", "reverberation", "non_speech")
        require_range(self, 0, 100, "gain_db", "colour_db", "masks")

    def __call__(self, clip: TimedClip, rng: np.random.Generator) -> TimedClip:
        if clip.words and (self.reorder or self.pause or self.drop_words):
            clip = self._splice(clip.mel, clip.words, rng)
        if rng.random() < self.speechless:
            clip = TimedClip(
                np.zeros((rng.integers(1, 6 * int(MEL_RATE)), MEL_BINS), np.float32), ()
            )
        if _happens(self.non_speech, rng):
            sound = non_speech(int(rng.uniform(0.5, 5) * MEL_RATE), rng)
            sound = np.pad(sound, ((int(rng.integers(40)), int(rng.integers(40))), (0, 0)))
            clip = TimedClip(sound * np.float32(10 ** rng.uniform(-1.7, -0.5)), ())
        mel, words = self._retime(clip, rng)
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
        return TimedClip(mel, words)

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

    def _retime(self, clip: TimedClip, rng: np.random.Generator) -> TimedClip:
        """Changes the tempo, delays by part of a frame and pads to whole frames."""
        speed = 1 + rng.uniform(-self.tempo, self.tempo)
        delay = int(rng.integers(MELS_PER_FRAME)) * self.delay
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


def _happens(chance: float, rng: np.random.Generator) -> bool:
    return bool(chance) and rng.random() < chance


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
    """Hiss of any colour, sometimes with a steady hum; 30 to 70 dB under the speech's peak."""
    level = (peak or 0.3) * 10 ** rng.uniform(-3.5, -1.5)
    tilt = rng.uniform(-2, 0.3) * np.linspace(0, 1, MEL_BINS) + 0.2 * smooth_curve(rng)
    noise = level * 10**tilt * flicker(length, rng)
    if rng.random() < 0.25:
        noise *= 10 ** rng.uniform(-3, 0)
        noise[:, :8] += level * 10 ** rng.uniform(0, 1.5) * rng.random(8) ** (1 + np.arange(8))
    return noise.astype(np.float32)


# Other rooms, microphones, levels and word orders, and sounds that are not speech.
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
