"""Short random crops of speech, drawn in pairs by speaker."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from unistream_jax.audio.loudness import speech_gain, speech_level
from unistream_jax.audio.mel import HOP, MEL_BINS, MEL_RATE, compress, mel_magnitudes
from unistream_jax.audio.timebase import Samples
from unistream_jax.data import costs
from unistream_jax.data.index import SpeakerIndex
from unistream_jax.data.packing import Share
from unistream_jax.errors import UserError
from unistream_jax.locations import is_remote

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split

Frames = Float[np.ndarray, "frames values"]
_CACHED_BYTES = 1 << 30
_SMALLEST_SHARE = 0.1  # A cache of less of the split than this would seldom be hit.


class Clips:
    """Reads a column's records as `frames` of `values` numbers each, and caches the first 1 GB.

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
        """Returns a reader of any utterance. From a bucket, `likely` ones come in parallel."""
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


def codec_frames(
    samples: Float[Any, "*batch samples"], on_mel: bool
) -> Float[Any, "*batch frames values"]:
    """Returns log-mel frames or hops, in NumPy or JAX. The first and last hop are only context."""
    if on_mel:
        return compress(mel_magnitudes(samples))
    return samples[..., HOP:-HOP].reshape(*samples.shape[:-1], -1, HOP)


def levelled(samples: Samples) -> Samples:
    """Returns a clip at the standard level, padded to whole hops and by one more at each end."""
    padded = np.zeros(len(samples) + -len(samples) % HOP + 2 * HOP, samples.dtype)
    np.multiply(samples, speech_gain(speech_level([samples])), out=padded[HOP:][: len(samples)])
    return padded


def clip_frames(samples: Samples, on_mel: bool) -> Frames:
    """Returns a whole clip's frames, at the standard level."""
    return codec_frames(levelled(samples), on_mel)


def random_crop(clip: np.ndarray, frames: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a crop, which sometimes overhangs an end so that a model also sees padding."""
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
        """Returns each row's speaker and utterance. Speakers repeat only when all are drawn."""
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


class SpeakerSampler:
    """Draws crops of `frames` frames. A row is the same on whichever host reads it."""

    def __init__(self, split: "Split", frames: int, on_mel: bool) -> None:
        self.split, self.frames, self.on_mel = split, frames, on_mel
        self.pairs = SpeakerPairs(split, split.speakers)
        self._clips = Clips(split, "audio", self._frames, MEL_BINS if on_mel else HOP)

    def _frames(self, record: bytes) -> Frames:
        from unistream_jax.audio.files import decode_flac  # Late: models run without soundfile.

        return clip_frames(decode_flac(record), self.on_mel)

    @staticmethod
    def seconds(rows: int, on_mel: bool) -> float:
        """Returns a batch's CPU time. Whole utterances are decoded, since they set the level."""
        return rows * costs.UTTERANCE_SECONDS * (costs.AUDIO_SECOND + on_mel * costs.MEL_SECOND)

    def utterances(
        self, rows: int, key: tuple[int, ...], share: Share
    ) -> Iterator[tuple[np.int32, Frames, np.random.Generator]]:
        """Yields the speaker, the whole utterance and the generator of each row in the share."""
        held, (speakers, utterances) = share.of(rows), self.pairs.draw(rows, key)
        read = self._clips.reader(utterances[held].tolist())
        for row in held:
            yield speakers[row], read(int(utterances[row])), np.random.default_rng([*key, 1, row])

    def batch(self, rows: int, key: tuple[int, ...], share: Share = Share()) -> Any:
        """Returns one crop for each row, as `[rows, frames, values]`."""
        drawn = self.utterances(rows, key, share)
        return np.stack([random_crop(clip, self.frames, rng) for _, clip, rng in drawn])
