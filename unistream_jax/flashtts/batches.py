"""FlashTTS's batch formats: stacked tracks for the language model, and crops for the decoder.

Position 0 holds the speaker. Position p holds speech token p - 1, text token p and the language,
and predicts speech token p. Speech token 0 is a start marker, and the last target is the end.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from unistream_jax.audio.mel import TOKEN_RATE, TOKEN_VALUES, TYPICAL_LOG_MEL, token_count
from unistream_jax.data import packed_source
from unistream_jax.data.index import Indices, by_speaker
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import PackedRows, PackedSource, ReadAhead
from unistream_jax.data.packing import NO_TARGET, Share, plan_rows, scattered
from unistream_jax.errors import NO_TRANSCRIPT, Rejected, UserError
from unistream_jax.locations import is_remote
from unistream_jax.losses.work import Work
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.text.transcripts import normal_case
from unistream_jax.text.words import UNSPACED, spaced

if TYPE_CHECKING:  # Models import this module, and run without the record libraries.
    from unistream_jax.data.shards import Split

NO_TEXT = -1
ANY_LANGUAGE = 0
GROUP_STEPS = 32  # In a large split, this many batches of crops share their reads.
_RUN = 16  # Neighbouring utterances, which a bucket gives in one request.
_COLUMNS = ("tokens", "mel", "speaker")
_MAX_TOKENS_PER_TEXT_TOKEN = 20
_CACHED_WORDS = 1 << 16


def token_columns(
    tokens: Int[np.ndarray, " tokens"],
    speaker: Float[np.ndarray, " speaker"],
    log_mel: Float[np.ndarray, "mels bins"] | None,
) -> dict[str, bytes]:
    """Returns an utterance's records, as `TokenSplit` reads them."""
    columns = {"tokens": tokens.astype("<u2"), "speaker": speaker.astype("<f4")}
    if log_mel is not None:
        columns["mel"] = log_mel.astype("<f2")
    return {name: array.tobytes() for name, array in columns.items()}


class _Group(NamedTuple):
    """The utterances of `GROUP_STEPS` batches."""

    split: "Split"  # A view that has their records in memory.
    utterances: Int[np.ndarray, "rows steps"]
    near: list[dict[int, list[int]]]  # Each row's utterances, grouped by speaker.


class TokenSplit:
    """A split of speech tokens. Methods read from `held`, a prefetched view, if it is given."""

    def __init__(self, split: "Split") -> None:
        self.split, self._speakers = split, split.speakers
        self.in_groups = len(split) > packed_source.WHOLE_UTTERANCES
        self._groups = ReadAhead[tuple[tuple[int, ...], tuple[int, ...]], _Group]()

    def tokens(self, index: int, held: "Split | None" = None) -> Int[np.ndarray, " tokens"]:
        return np.frombuffer((held or self.split).read("tokens", index), "<u2").astype(np.int32)

    def mel(self, index: int, held: "Split | None" = None) -> Float[np.ndarray, "tokens values"]:
        stored = np.frombuffer((held or self.split).read("mel", index), "<f2")
        return stored.reshape(-1, TOKEN_VALUES)

    def voice(
        self,
        index: int,
        rng: np.random.Generator,
        held: "Split | None" = None,
        near: Sequence[int] = (),
    ) -> Float[np.ndarray, " speaker"]:
        """Returns the embedding of a random utterance by the same speaker, like a voice prompt's.

        `near` lists the speaker's prefetched utterances. If there are several, it is one of them.
        """
        same = near if len(near) > 1 else self._speakers.of(index)
        other = int(same[int(rng.integers(len(same)))]) if len(same) else index
        return np.frombuffer((held or self.split).read("speaker", other), "<f4")

    def crops(self, rows: int, length: int, key: tuple[int, ...], share: Share) -> "TokenCrops":
        """Returns this host's share of a batch of random crops. The key ends with the step."""
        numbers = share.of(rows)
        rngs = [np.random.default_rng([*key, number]) for number in numbers]
        held, indices, near = self._choose(key, numbers, rngs)
        features = len(held.read("speaker", int(indices[0]))) // 4
        crops = TokenCrops.empty(numbers, length, features)
        for row, (index, rng) in enumerate(zip(indices.tolist(), rngs, strict=True)):
            tokens = self.tokens(index, held)
            # The start is clipped, so that both ends of an utterance get their share.
            spare = max(len(tokens) - length, 0)
            start = min(max(int(rng.integers(-length // 4, spare + length // 4 + 1)), 0), spare)
            span, size = slice(start, start + length), min(length, len(tokens))
            crops.tokens[row, :size], crops.present[row, :size] = tokens[span], True
            crops.mel[row, :size] = self.mel(index, held)[span]
            crops.mel[row, :size] -= TYPICAL_LOG_MEL
            crops.speaker[row] = self.voice(index, rng, held, near[row].get(index, ()))
        return crops

    def _choose(
        self, key: tuple[int, ...], numbers: list[int], rngs: list[np.random.Generator]
    ) -> tuple["Split", Indices, list[dict[int, list[int]]]]:
        if self.in_groups:
            number, place = divmod(key[-1], GROUP_STEPS)
            wanted = (*key[:-1], number), tuple(numbers)
            group = self._groups.fetch(wanted, self._read_group, kept=2).result()
            return group.split, group.utterances[:, place], group.near
        indices = np.array([rng.integers(len(self.split)) for rng in rngs])
        held = self.split.holding(_COLUMNS, indices) if is_remote(self.split.folder) else self.split
        return held, indices, [{}] * len(rngs)

    def _read_group(self, wanted: tuple[tuple[int, ...], tuple[int, ...]]) -> _Group:
        """Draws shuffled runs of neighbours for each row. All utterances are equally likely."""
        (key, numbers), rows = wanted, []
        for number in numbers:
            rng = np.random.default_rng([*key, number, 1])
            runs = rng.integers(len(self.split), size=(GROUP_STEPS // _RUN, 1)) + np.arange(_RUN)
            rows.append(rng.permutation(runs.ravel() % len(self.split)))
        near = [by_speaker(self.split.index, row) for row in rows]
        return _Group(self.split.holding(_COLUMNS, np.ravel(rows)), np.array(rows), near)


class TokenCrops(NamedTuple):
    """A batch for the token-to-mel network: one crop of an utterance in each row.

    Attributes:
        mel: Each token's three log-mel frames, minus the typical level.
        tokens: The speech tokens.
        present: A mask that is false on padding.
        speaker: A speaker embedding from any utterance of the same speaker.
        examples: Each row's number in the global batch, which keys its noise.
    """

    mel: Float[Any, "rows tokens values"]
    tokens: Int[Any, "rows tokens"]
    present: Bool[Any, "rows tokens"]
    speaker: Float[Any, "rows speaker"]
    examples: Int[Any, " rows"]

    @classmethod
    def empty(cls, rows: list[int], length: int, speaker: int) -> "TokenCrops":
        tokens = np.zeros((len(rows), length), np.int32)
        mel = np.zeros((*tokens.shape, TOKEN_VALUES), "f")
        voices = np.zeros((len(rows), speaker), "f")
        return cls(mel, tokens, tokens > 0, voices, np.array(rows, np.int32))

    def work(self) -> Work:
        return Work(self.present.sum() / TOKEN_RATE)


@dataclass(frozen=True)
class TrackLayout:
    """The sizes of the language model's tracks.

    Attributes:
        codes: The number of speech codes.
        speaker_features: The size of a speaker embedding.
        languages: The language tags, in lower case.
        max_text_tokens: The longest text of a sequence. Training rejects longer utterances, and a
            session splits longer text into segments.
    """

    codes: int = 6561
    speaker_features: int = 192
    languages: tuple[str, ...] = ("en",)
    max_text_tokens: int = 128

    def __post_init__(self) -> None:
        require_positive(self, "speaker_features", "max_text_tokens")
        require_range(self, 2, 65_000, "codes")
        if not self.languages or any(tag != tag.lower() or not tag for tag in self.languages):
            raise UserError("languages must list one or more lower-case tags")

    @property
    def boundary(self) -> int:
        """The speech token that marks the start as an input, and the end as an output."""
        return self.codes

    def speech_limit(self, text_tokens: Any) -> Any:
        """Returns the number of speech tokens at which a model that does not stop is cut off."""
        return _MAX_TOKENS_PER_TEXT_TOKEN * text_tokens + int(TOKEN_RATE)

    def language_row(self, tag: str | None) -> int:
        """Returns a tag's embedding row. Case is ignored, and "en-US" falls back on "en"."""
        given = (tag or "").strip().lower().replace("_", "-")
        if given in ("", "auto"):
            return 1 if len(self.languages) == 1 else ANY_LANGUAGE
        for name in (given, given.partition("-")[0]):
            if name in self.languages:
                return 1 + self.languages.index(name)
        raise UserError(f"unknown language '{tag}'; this model has {', '.join(self.languages)}")


class Tracks(NamedTuple):
    """A batch for the language model and the MTP heads: rows of packed sequences.

    Attributes:
        speech: The previous speech token.
        text: The text token, or -1 once the text has ended.
        language: The row of the language's embedding.
        speaker: The speaker embedding, which is read at position 0 alone.
        positions: The position within the sequence.
        segments: 1, 2, ... for a row's sequences, and 0 for padding.
        targets: The speech token to predict, or -1 where there is none.
        text_targets: The text token that the target belongs to, and the next one. Both are -1
            without word timestamps.
    """

    speech: Int[Any, "*rows length"]
    text: Int[Any, "*rows length"]
    language: Int[Any, "*rows length"]
    speaker: Float[Any, "*rows length speaker"]
    positions: Int[Any, "*rows length"]
    segments: Int[Any, "*rows length"]
    targets: Int[Any, "*rows length"]
    text_targets: Int[Any, "*rows length 2"]

    @classmethod
    def empty(cls, *shape: int, speaker: int) -> "Tracks":
        speech, language, positions, segments = np.zeros((4, *shape), np.int32)
        text, targets = np.full(shape, NO_TEXT, np.int32), np.full(shape, NO_TARGET, np.int32)
        voices, words = np.zeros((*shape, speaker), "f"), np.full((*shape, 2), NO_TARGET, np.int32)
        return cls(speech, text, language, voices, positions, segments, targets, words)

    def sparse(self) -> "Tracks":
        """Keeps only the speaker embeddings that are read. The rest is 96% of the paper's batch."""
        return self._replace(speaker=self.speaker[self._starts])

    def dense(self) -> "Tracks":
        """Undoes `sparse`."""
        return self._replace(speaker=scattered(self.speaker, self._starts))

    @property
    def _starts(self) -> Bool[Any, "*rows length"]:
        return (self.positions == 0) & (self.segments > 0)

    def work(self, flops_per_token: float) -> Work:
        tokens = (self.segments > 0).sum()
        return Work(tokens / TOKEN_RATE, tokens, self.segments.size, flops_per_token * tokens)


class Sentence(NamedTuple):
    """One sequence, before it is packed into a row."""

    speech: Int[np.ndarray, " tokens"]
    text: Sequence[int]
    language: int
    speaker: Float[np.ndarray, " speaker"]
    alignment: Int[np.ndarray, " tokens"] | None = None  # Each token's index into `text`.


def pack_tracks(sentences: Sequence[Sentence], layout: TrackLayout, length: int) -> Tracks:
    """Returns one row that holds the sentences in order."""
    row, start = Tracks.empty(length, speaker=layout.speaker_features), 0
    for segment, sentence in enumerate(sentences, start=1):
        stop = start + len(sentence.speech) + 2
        row.segments[start:stop], row.positions[start:stop] = segment, np.arange(stop - start)
        row.speaker[start], row.language[start:stop] = sentence.speaker, sentence.language
        row.speech[start + 1], row.speech[start + 2 : stop] = layout.boundary, sentence.speech
        row.targets[start + 1 : stop - 1], row.targets[stop - 1] = sentence.speech, layout.boundary
        row.text[start + 1 : start + 1 + len(sentence.text)] = sentence.text
        if sentence.alignment is not None:
            text = np.array([*sentence.text, 0])  # Token 0 stands for the end of the text.
            row.text_targets[start + 1 : stop - 1] = text[sentence.alignment[:, None] + [0, 1]]
        start = stop
    return row


def text_tokens(tokenizer: TextTokenizer, text: str) -> list[int]:
    """Tokenizes word by word. A character of a script without spaces gets no leading space."""
    words = spaced(text).split()
    tokens = (tokenizer.encode(x) if UNSPACED.match(x) else tokenizer.encode_word(x) for x in words)
    return [token for word in tokens for token in word]


def label_words(label: Label) -> list[str]:
    """Returns a transcript's words in normal case."""
    return normal_case([word.text for word in label.words or ()] or label.text.split())


def require_fit(label: Label, text: int, layout: TrackLayout, row_length: int) -> None:
    """Raises `Rejected` for an utterance with `text` text tokens that no row can hold."""
    speech = token_count(label.samples)
    try:
        layout.language_row(label.language)
    except UserError:
        raise Rejected(f"the language '{label.language}' is not in `languages`") from None
    for reason, applies in {
        NO_TRANSCRIPT: not text,
        f"over {layout.max_text_tokens} text tokens": text > layout.max_text_tokens,
        "more text tokens than speech tokens": text > speech,
        f"longer than a row of {row_length}": speech + 2 > row_length,
    }.items():
        if applies:
            raise Rejected(reason)


class _Entry(NamedTuple):
    utterance: int
    label: Label
    words: list[list[int]]  # The text's tokens, by timed word.
    near: Sequence[int]  # The speaker's utterances in this block, which cost nothing to read.


class TrackSource(PackedSource[_Entry]):
    """A split's speech tokens as packed rows."""

    columns = ("tokens", "speaker")

    def __init__(
        self, split: "Split", layout: TrackLayout, text: TextTokenizer, length: int, seed: int
    ) -> None:
        self._layout, self._length, self._seed = layout, length, seed
        self._tokens_of = functools.lru_cache(_CACHED_WORDS)(functools.partial(text_tokens, text))
        self._stored = TokenSplit(split)
        super().__init__(split, seed)

    def _plan(self, labels: dict[int, Label], number: int) -> PackedRows[_Entry]:
        usable, rejections = [], Counter[str]()
        near = by_speaker(self.split.index, np.array([*labels])) if self.in_blocks else {}
        for index, label in labels.items():
            words = list(map(self._tokens_of, label_words(label)))
            entry = _Entry(index, label, words, near.get(index, ()))
            try:
                require_fit(label, sum(map(len, words)), self._layout, self._length)
                usable.append(entry)
            except Rejected as reason:
                rejections[str(reason)] += 1
        lengths = [token_count(entry.label.samples) + 2 for entry in usable]
        rows = plan_rows(lengths, self._length, np.random.default_rng([self._seed, number]))
        return [[usable[entry] for entry in row] for row in rows], rejections

    def row(self, row: int, rng: np.random.Generator, open_language: float = 0) -> Tracks:
        """Returns a packed row. `open_language` is the probability of withholding a language."""
        sentences, (split, entries) = [], self.entries(row)
        for index, label, words, near in entries:
            speech = self._stored.tokens(index, split)
            tag = None if rng.random() < open_language else label.language
            text = [token for word in words for token in word]
            voice = self._stored.voice(index, rng, split, near)
            language, alignment = self._layout.language_row(tag), _alignment(label, words, speech)
            sentences.append(Sentence(speech, text, language, voice, alignment))
        return pack_tracks(sentences, self._layout, self._length)


def _alignment(label: Label, words: list[list[int]], speech: Indices) -> Indices | None:
    """Returns each speech token's index into the text. A word's tokens share its time evenly."""
    if not label.words:
        return None
    starts = [
        place * ((word.end - word.start) / len(tokens)) + word.start
        for word, tokens in zip(label.words, words, strict=True)
        for place in range(len(tokens))
    ]
    return np.searchsorted(starts[1:], (np.arange(len(speech)) + 0.5) / TOKEN_RATE)
