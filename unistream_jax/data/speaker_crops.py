"""Short random crops of speech, drawn in pairs by speaker."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from unistream_jax.audio.loudness import speech_gain, speech_level
from unistream_jax.audio.mel import HOP, MEL_BINS, MEL_RATE, compress, mel_magnitudes
from unistream_jax.audio.timebase import Samples
from unistream_jax.cyclecodec.batches import SpeakerPerturbation
from unistream_jax.data import costs
from unistream_jax.data.index import SpeakerIndex
from unistream_jax.data.share import Share
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote
from unistream_jax.losses.work import Work

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split


_CACHED_BYTES = 1 << 30
_SMALLEST_SHARE = 0.1  # A cache of less of the split than this would seldom be hit.


class Clips:
    """Keeps the first 1 GB of what `frames` makes of a column's records, at `values` a frame.

    Utterances are drawn at random, so nothing would be gained by replacing them.
    """

    def __init__(
        self, split: "Split", column: str, frames: Callable[[bytes], np.ndarray], values: int
    ) -> None:
        self._split, self._column, self._frames = split, column, frames
        self._kept: dict[int, np.ndarray] = {}
        share = _CACHED_BYTES / (4 * values * MEL_RATE * split.summary.seconds)
        self._capacity = int(share * len(split)) if share >= _SMALLEST_SHARE else 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def reader(self, likely: Iterable[int]) -> Callable[[int], np.ndarray]:
        """Gives any utterance's frames. From a bucket, the likely ones are fetched side by side."""
        split = self._split
        if is_remote(split.folder):
            missing = {index for index in likely if index not in self._kept}
            split = split.holding([self._column], np.fromiter(missing, np.int64))

        def read(index: int) -> np.ndarray:
            if (frames := self._kept.get(index)) is None:
                frames = self._frames(split.read(self._column, index))
                if len(self._kept) < self._capacity:
                    self._kept[index] = frames
            return frames

        return read


Frames = Float[np.ndarray, "frames values"]


class SpeakerCrops(NamedTuple):
    """A frame holds 320 samples or 80 log-mel bins. Frames of zeros pad a short utterance."""

    speech: Float[Any, "rows frames values"]
    other_crop: Float[Any, "rows frames values"]  # Of the same utterance; it may overlap.
    speakers: Int[Any, " rows"]
    disguised: Float[Any, "rows frames values"] | None = None  # `speech` in another voice.

    def work(self) -> Work:
        return Work(math.prod(self.speech.shape[:2]) / MEL_RATE)


def codec_frames(
    samples: Float[Any, "*batch samples"], on_mel: bool
) -> Float[Any, "*batch frames values"]:
    """The first and last hop of `samples` are only context. Takes NumPy or JAX arrays."""
    if on_mel:
        return compress(mel_magnitudes(samples))
    return samples[..., HOP:-HOP].reshape(*samples.shape[:-1], -1, HOP)


def levelled(samples: Samples) -> Samples:
    """A whole clip at the standard level, padded to whole hops, and by one more at each end."""
    padded = np.zeros(len(samples) + -len(samples) % HOP + 2 * HOP, samples.dtype)
    np.multiply(samples, speech_gain(speech_level([samples])), out=padded[HOP:][: len(samples)])
    return padded


def clip_frames(samples: Samples, on_mel: bool) -> Frames:
    return codec_frames(levelled(samples), on_mel)


def random_crop(clip: np.ndarray, frames: int, rng: np.random.Generator) -> np.ndarray:
    """Now and then it overhangs an end, so that a model also learns what padding looks like."""
    overhang = frames // 8
    start = int(rng.integers(-overhang, max(len(clip) - frames, 0) + overhang + 1))
    start = min(start, len(clip) - 1)
    crop = np.zeros((frames, *clip.shape[1:]), clip.dtype)
    part = clip[max(start, 0) : start + frames]
    crop[max(-start, 0) :][: len(part)] = part
    return crop


class SpeakerPairs:
    """Draws a speaker by the square root of their hours, so that no few of them dominate."""

    def __init__(self, split: "Split", speakers: SpeakerIndex) -> None:
        if not len(speakers):
            raise UserError(f"{split.folder}: the split '{split.name}' holds no speech")
        self.utterances, roots = speakers, np.sqrt(speakers.samples())
        self._probs = roots / roots.sum()
        self._bounds = np.cumsum(self._probs)
        self._bounds /= self._bounds[-1]

    def draw(
        self, rows: int, key: tuple[int, ...]
    ) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Each row's speaker and utterance. Speakers repeat only when all have had a turn."""
        rng, count = np.random.default_rng(key), min(rows // 2, len(self.utterances))
        # This is `choice`'s own first try, without its pass over all speakers.
        speakers = self._bounds.searchsorted(rng.random(count), "right")
        if len(set(speakers.tolist())) < count:
            rng = np.random.default_rng(key)
            speakers = rng.choice(len(self.utterances), count, False, self._probs)
        speakers = np.resize(speakers, rows // 2)
        own = (self.utterances[speaker] for speaker in speakers.tolist())
        pairs = [rng.choice(each, 2, replace=len(each) < 2) for each in own]
        return speakers.repeat(2).astype(np.int32), np.concatenate(pairs)


@dataclass
class SpeakerSampler:
    split: "Split"
    frames: int
    on_mel: bool
    disguise: SpeakerPerturbation | None = None
    new_voices: SpeakerPerturbation | None = (
        None  # Changes all of a speaker's crops in a batch alike.
    )

    def __post_init__(self) -> None:
        self.pairs = SpeakerPairs(self.split, self.split.speakers)
        self._clips = Clips(self.split, "audio", self._frames, MEL_BINS if self.on_mel else HOP)

    def _frames(self, record: bytes) -> Frames:
        from unistream_jax.audio.files import decode_flac  # Late: models run without soundfile.

        return clip_frames(decode_flac(record), self.on_mel)

    @staticmethod
    def seconds(rows: int, on_mel: bool) -> float:
        """The CPU time for a batch. A crop's level is its whole utterance's, so all is decoded."""
        return rows * costs.UTTERANCE_SECONDS * (costs.AUDIO_SECOND + on_mel * costs.MEL_SECOND)

    def batch(self, rows: int, key: tuple[int, ...], share: Share = Share()) -> SpeakerCrops:
        """A row is the same on whichever host reads it."""
        held, (speakers, utterances) = share.of(rows), self.pairs.draw(rows, key)
        clips = self._clips.reader(utterances[held].tolist())

        def row(index: int) -> list[Frames]:
            rng, clip = np.random.default_rng([*key, 1, index]), clips(int(utterances[index]))
            crops = [random_crop(clip, self.frames, rng) for _ in range(2)]
            if self.new_voices:
                voice = [*key, 2, speakers[index]]
                crops = [self.new_voices(crop, np.random.default_rng(voice)) for crop in crops]
            return [*crops, self.disguise(crops[0], rng)] if self.disguise else crops

        speech, other, *disguised = map(np.stack, zip(*map(row, held), strict=True))
        return SpeakerCrops(speech, other, speakers[held], *disguised)
