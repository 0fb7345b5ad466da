"""How text tokens and speech frames interleave, for ASR and TTS. Training and sessions share it."""

import abc
import enum
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields
from typing import Literal, NamedTuple, Self

from unistream_jax.data.packing import NO_TARGET
from unistream_jax.errors import Rejected
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range
from unistream_jax.text.tokenizer import TextTokenizer


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids. The defaults are VibeVoice's, and spare rows of Qwen's table for the new ones."""

    eos: int = 151643
    listen_start: int = 151646
    listen_end: int = 151647
    speech_start: int = 151652
    speech_end: int = 151653
    frame: int = 151654  # Stands in for a speech frame, and as a target means "continue".
    chunk_end: int = 151665
    asr_task: int = 151666
    tts_task: int = 151667
    lookahead: int = 151668
    input_end: int = 151669

    @classmethod
    def after(cls, text_tokens: int) -> Self:
        """Markers that follow a tokenizer's own ids, so that no text can spell one."""
        return cls(*range(text_tokens, text_tokens + len(fields(cls))))

    @classmethod
    def for_table(cls, rows: int, text_tokens: int) -> Self:
        """For a pretrained table: VibeVoice's where it has Qwen's spare rows, or else new ones."""
        qwen = cls()
        return qwen if text_tokens <= qwen.asr_task <= qwen.last < rows else cls.after(text_tokens)

    @property
    def last(self) -> int:
        return max(astuple(self))


class Vocabulary(NamedTuple):
    """All that a model's tokens can be."""

    special_tokens: SpecialTokens
    text: TextTokenizer


class Kind(enum.IntEnum):
    """What a position holds."""

    TOKEN = 0
    VOICE = 1  # A frame of the voice prompt: the acoustic latent alone.
    SPEECH = 2  # A frame of the utterance: acoustic latent and semantic feature.


@dataclass
class Interleaved:
    """`targets[i]` is the token that position `i` must predict. Frames come in their own order."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    spoken: list[int] = field(default_factory=list)  # Per TTS frame: the token said as it ends.
    prefix: int = 0  # This many positions at the start stay visible for ever.

    def __len__(self) -> int:
        return len(self.tokens)

    def add(
        self, tokens: Iterable[int], kind: Kind = Kind.TOKEN, supervised: bool = False
    ) -> "Interleaved":
        """With `supervised`, each token is the target of the position before it."""
        tokens = list(tokens)
        self.tokens += tokens
        self.kinds += [kind] * len(tokens)
        if supervised:
            self.targets[-1:] = [*tokens, NO_TARGET]
        else:
            self.targets += [NO_TARGET] * len(tokens)
        return self


@register_part("unistream/asr")
@dataclass(frozen=True)
class AsrLayout:
    """Step `k` owns the words that end in frames `k * frames + 1 .. (k + 1) * frames`.

    The audio runs `lookahead` frames ahead of that. The last step has fewer frames than it is due,
    perhaps none; it is marked, and owns all remaining words.
    """

    frames: int = 4
    lookahead: int = 3
    max_block_tokens: int = 32
    window: int = 2048

    def __post_init__(self) -> None:
        require_positive(self, "frames", "max_block_tokens", "window")
        require_range(self, 0, 1024, "lookahead")

    def frames_due(self, step: int) -> int:
        return self.frames + (self.lookahead if step == 0 else 0)

    def is_last(self, step: int, frames: int) -> bool:
        return frames < self.frames_due(step)

    def add_audio(
        self, out: Interleaved, special_tokens: SpecialTokens, step: int, frames: int
    ) -> Interleaved:
        """Everything that the model reads before it writes step `step`'s words."""
        if step == 0:
            out.add([special_tokens.asr_task]).prefix = 1
        out.add([special_tokens.listen_start]).add([special_tokens.frame] * frames, Kind.SPEECH)
        return out.add(
            [special_tokens.input_end if self.is_last(step, frames) else special_tokens.listen_end]
        )

    def terminator(self, special_tokens: SpecialTokens, step: int, frames: int) -> int:
        """The token that follows a step's words."""
        return special_tokens.eos if self.is_last(step, frames) else special_tokens.chunk_end

    def build(
        self,
        special_tokens: SpecialTokens,
        words: Sequence[Sequence[int]],
        ends: Sequence[int],
        frames: int,
    ) -> Interleaved:
        """`ends[i]` is the number of frames that must be read to hear all of word `i`."""
        out, word = Interleaved(), 0
        for step in itertools.count():
            count = min(frames, self.frames_due(step))
            frames -= count
            last = self.is_last(step, count)
            text: list[int] = []
            while word < len(words) and (last or ends[word] <= (step + 1) * self.frames):
                text += words[word]
                word += 1
            if len(text) > self.max_block_tokens:
                raise Rejected(f"a block has over {self.max_block_tokens} tokens")
            self.add_audio(out, special_tokens, step, count)
            out.add([*text, self.terminator(special_tokens, step, count)], supervised=True)
            if last:
                break
        return out


PendingWords = deque[Sequence[int]]


@dataclass(frozen=True)
class Block:
    """Text to read before the next speech. `frames` is None where the model decides the length."""

    text: list[int]
    frames: int | None
    last: bool


@dataclass(frozen=True, kw_only=True)
class _TtsLayout(abc.ABC):
    voice_frames: int = 75  # The longest voice prompt; a longer one is cut.
    window: int = 2048

    @abc.abstractmethod
    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        """Removes the next block's text from `words`, or returns None to wait for more."""

    @abc.abstractmethod
    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        """When to cut off a block that the model does not end by itself."""

    @abc.abstractmethod
    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        """How an utterance's frames are shared among its blocks."""

    @property
    def max_text_tokens(self) -> float:
        """Where text runs ahead of its speech, it must stay in view at up to 4 frames a token."""
        return self.window // 5

    def other_ends(self, special_tokens: SpecialTokens) -> tuple[int, ...]:
        """The tokens beside `speech_end` with which the model may stop speaking."""
        return ()

    def prefix(self, vocab: Vocabulary, voice_frames: int, with_text: bool = True) -> Interleaved:
        out = Interleaved().add([vocab.special_tokens.tts_task])
        if voice_frames:
            _add_voice(out, vocab.special_tokens, voice_frames)
        out.prefix = len(out)
        return out

    def open_block(
        self, out: Interleaved, special_tokens: SpecialTokens, block: Block, with_text: bool
    ) -> Interleaved:
        """Everything that the model reads before it speaks; `speech_end` follows the frames."""
        return out.add([*(block.text if with_text else ()), special_tokens.speech_start])

    def build(
        self,
        vocab: Vocabulary,
        words: Sequence[Sequence[int]],
        ends: Sequence[int],
        frames: int,
        voice_frames: int = 0,
        with_text: bool = True,
    ) -> Interleaved:
        """`ends[i]` is the number of frames that must be spoken to say all of word `i`."""
        if not words:
            raise Rejected("no words")
        special_tokens, pending = vocab.special_tokens, deque(words)
        blocks: list[Block] = []
        while not (blocks and blocks[-1].last):
            block = self.take_block(vocab, pending, closed=True)
            assert block is not None
            blocks.append(block)
        out = self.prefix(vocab, voice_frames, with_text)
        for block, count in zip(blocks, self._block_frames(blocks, ends, frames), strict=True):
            decides = with_text and block.frames is None  # Without text nobody can know the end.
            self.open_block(out, special_tokens, block, with_text)
            out.add([special_tokens.frame] * count, Kind.SPEECH, supervised=decides)
            out.add([special_tokens.speech_end], supervised=decides)
        if with_text:
            out.spoken = _spoken_tokens(words, ends, frames)
        return out


def _add_voice(out: Interleaved, special_tokens: SpecialTokens, frames: int) -> Interleaved:
    out.add([special_tokens.speech_start]).add([special_tokens.frame] * frames, Kind.VOICE)
    return out.add([special_tokens.speech_end])


def _spoken_tokens(words: Sequence[Sequence[int]], ends: Sequence[int], frames: int) -> list[int]:
    """For each frame, the token under way at its end. A word's tokens share its time evenly."""
    spoken: list[int] = []
    for word, end in zip(words, ends, strict=True):
        count = end - 1 - len(spoken)
        spoken += [word[index * len(word) // count] for index in range(count)]
    return spoken + [NO_TARGET] * (frames - len(spoken))


@register_part("unistream/time_aligned")
@dataclass(frozen=True, kw_only=True)
class TimeAlignedLayout(_TtsLayout):
    """A block speaks `words` words and shows `lookahead` more, which return in the next block."""

    kind: Literal["time_aligned"] = "time_aligned"
    words: int = 2
    lookahead: int = 2
    max_block_frames: int = 32
    # Puts `input_end` in each place for which the text has no word left. All blocks then have one
    # shape, and a small model can tell whether its last block holds one word or two.
    pad_blocks: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "words", "max_block_frames", "voice_frames", "window")
        require_range(self, 0, 1024, "lookahead")

    @property
    def max_text_tokens(self) -> float:
        return math.inf

    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        if len(words) < (1 if closed else self.words + self.lookahead):
            return None
        padding = itertools.repeat([vocab.special_tokens.input_end] if self.pad_blocks else [])
        shown = list(itertools.islice(itertools.chain(words, padding), self.words + self.lookahead))
        shown.insert(self.words, [vocab.special_tokens.lookahead])
        for _ in range(min(self.words, len(words))):
            words.popleft()
        return Block([token for word in shown for token in word], None, last=closed and not words)

    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        return self.max_block_frames

    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        if frames < len(blocks):
            raise Rejected("fewer frames than blocks")
        cuts = [0]
        for index in range(1, len(blocks)):  # A pause joins the next block; each gets a frame.
            latest = frames - (len(blocks) - index)
            cuts.append(min(max(ends[index * self.words - 1], cuts[-1] + 1), latest))
        counts = [end - start for start, end in itertools.pairwise([*cuts, frames])]
        if max(counts) > self.max_block_frames:
            raise Rejected(f"a block has over {self.max_block_frames} frames")
        return counts


@register_part("unistream/fixed_ratio")
@dataclass(frozen=True, kw_only=True)
class FixedRatioLayout(_TtsLayout):
    """`tokens` tokens, then `frames` frames. When the text has ended, speech runs to its end."""

    kind: Literal["fixed_ratio"] = "fixed_ratio"
    tokens: int = 5
    frames: int = 6
    max_frames_per_token: int = 8

    def __post_init__(self) -> None:
        require_positive(self, "tokens", "frames", "max_frames_per_token", "voice_frames", "window")

    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        text: list[int] = []
        while words and len(text) < self.tokens:
            text += words.popleft()
        if len(text) >= self.tokens:
            words.appendleft(text[self.tokens :])
            return Block(text[: self.tokens], self.frames, last=False)
        if closed:
            return Block([*text, vocab.special_tokens.input_end], None, last=True)
        words.append(text)
        return None

    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        return max(self.max_frames_per_token * tokens_read - frames_spoken, 1)

    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        counts = [self.frames] * (len(blocks) - 1)
        if frames <= sum(counts):
            raise Rejected("the speech ends before its text")
        return [*counts, frames - sum(counts)]


@register_part("unistream/stock")
@dataclass(frozen=True, kw_only=True)
class StockLayout(_TtsLayout):
    """VibeVoice's own prompt, for one speaker: all the text, then all the speech."""

    kind: Literal["stock"] = "stock"
    voice_frames: int = 225
    window: int = 4096
    instruction: str = (
        " Transform the text provided by various speakers into speech output,"
        " utilizing the distinct voice of each respective speaker.\n"
    )

    def __post_init__(self) -> None:
        require_positive(self, "voice_frames", "window")

    def other_ends(self, special_tokens: SpecialTokens) -> tuple[int, ...]:
        return special_tokens.eos, special_tokens.speech_start

    def prefix(self, vocab: Vocabulary, voice_frames: int, with_text: bool = True) -> Interleaved:
        encode = vocab.text.encode
        out = Interleaved().add(encode(self.instruction) if with_text else ())
        if voice_frames:
            out.add(encode(" Voice input:\n") + encode(" Speaker 0:"))
            _add_voice(out, vocab.special_tokens, voice_frames).add(encode("\n"))
        out.prefix = len(out)
        return out

    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        if not closed:
            return None
        # Encoded anew as one line, since a last punctuation mark and the newline share a token.
        line = " ".join(vocab.text.decode_words([token for word in words for token in word]))
        words.clear()
        pieces = " Text input:\n", f" Speaker 0: {line}\n", " Speech output:\n"
        return Block([t for piece in pieces for t in vocab.text.encode(piece)], None, last=True)

    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        return min(8 * tokens_read + 32, self.window - tokens_read)

    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        return [frames]


TtsLayout = TimeAlignedLayout | FixedRatioLayout | StockLayout
