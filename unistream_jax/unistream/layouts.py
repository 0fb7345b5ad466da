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
    """The special tokens' ids. The defaults are VibeVoice's, and spare rows of Qwen's table."""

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
        """Returns ids that follow a tokenizer's own, so that no text can spell one."""
        return cls(*range(text_tokens, text_tokens + len(fields(cls))))

    @classmethod
    def for_table(cls, rows: int, text_tokens: int) -> Self:
        """Returns VibeVoice's ids for a table with Qwen's spare rows, or else new ones."""
        qwen = cls()
        return qwen if text_tokens <= qwen.asr_task <= qwen.last < rows else cls.after(text_tokens)

    @property
    def last(self) -> int:
        """The largest id."""
        return max(astuple(self))


class Vocabulary(NamedTuple):
    """A model's special tokens and text tokenizer."""

    special_tokens: SpecialTokens
    text: TextTokenizer


class Kind(enum.IntEnum):
    """What a position holds, as in `Rows.kinds`: `TOKEN`, `VOICE` (the prompt) or `SPEECH`."""

    TOKEN = 0
    VOICE = 1  # A frame of the voice prompt: the acoustic latent alone.
    SPEECH = 2  # A frame of the utterance: acoustic latent and semantic feature.


@dataclass
class Interleaved:
    """A sequence of tokens and frame placeholders. Position `i` must predict `targets[i]`."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    spoken: list[int] = field(default_factory=list)  # Per TTS frame: the token said as it ends.
    prefix: int = 0  # This many positions at the start stay visible beside the window.

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], kind: Kind = Kind.TOKEN, supervised: bool = False) -> Self:
        """Appends tokens. With `supervised`, each is the target of the position before it."""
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
    """The ASR sequence: each block of frames is followed by the words that ended in it.

    Step `k` emits the words that end in frames `k * frames + 1 .. (k + 1) * frames`. The last step
    has fewer frames than it is due, perhaps none. It is marked, and emits all remaining words.

    Attributes:
        frames: The number of frames in a block, at 7.5 frames/s.
        lookahead: The number of frames by which the audio runs ahead of the words.
        max_block_tokens: The most tokens that a step may emit. Training rejects longer blocks.
        window: The sliding attention window, in positions.
    """

    frames: int = 4
    lookahead: int = 3
    max_block_tokens: int = 32
    window: int = 2048

    def __post_init__(self) -> None:
        require_positive(self, "frames", "max_block_tokens", "window")
        require_range(self, 0, 1024, "lookahead")

    def frames_due(self, step: int) -> int:
        """Returns the number of new frames that a step reads."""
        return self.frames + (self.lookahead if step == 0 else 0)

    def is_last(self, step: int, frames: int) -> bool:
        """Returns whether a step with this many frames ends the stream."""
        return frames < self.frames_due(step)

    def add_audio(
        self, out: Interleaved, special_tokens: SpecialTokens, step: int, frames: int
    ) -> Interleaved:
        """Appends all that the model reads before it emits a step's words."""
        if step == 0:
            out.add([special_tokens.asr_task]).prefix = 1
        end = special_tokens.input_end if self.is_last(step, frames) else special_tokens.listen_end
        out.add([special_tokens.listen_start]).add([special_tokens.frame] * frames, Kind.SPEECH)
        return out.add([end])

    def terminator(self, special_tokens: SpecialTokens, step: int, frames: int) -> int:
        """Returns the token that follows a step's words."""
        return special_tokens.eos if self.is_last(step, frames) else special_tokens.chunk_end

    def build(
        self,
        special_tokens: SpecialTokens,
        words: Sequence[Sequence[int]],
        ends: Sequence[int],
        frames: int,
    ) -> Interleaved:
        """Returns an utterance's sequence. Word `i` ends within the first `ends[i]` frames."""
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
    """The text that precedes some speech. `frames` is None where the model decides the length."""

    text: list[int]
    frames: int | None
    last: bool


@dataclass(frozen=True, kw_only=True)
class _TtsLayout(abc.ABC):
    """A TTS sequence: a prefix with the voice prompt, then blocks of text and speech in turn."""

    voice_frames: int = 75
    window: int = 2048

    @abc.abstractmethod
    def take_block(self, vocab: Vocabulary, words: PendingWords, closed: bool) -> Block | None:
        """Removes the next block's text from `words`, or returns None to wait for more."""

    @abc.abstractmethod
    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        """Returns the frame count at which a block is cut off, if the model does not end it."""

    @abc.abstractmethod
    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        """Returns each block's share of an utterance's frames."""

    @property
    def max_text_tokens(self) -> float:
        """The longest text that stays in the window until it is spoken, at 4 frames a token."""
        return self.window // 5

    def other_ends(self, special_tokens: SpecialTokens) -> tuple[int, ...]:
        """Returns the tokens beside `speech_end` with which the model may end its speech."""
        return ()

    def prefix(self, vocab: Vocabulary, voice_frames: int, with_text: bool = True) -> Interleaved:
        """Returns the task token and the voice prompt, which stay visible throughout."""
        out = Interleaved().add([vocab.special_tokens.tts_task])
        if voice_frames:
            _add_voice(out, vocab.special_tokens, voice_frames)
        out.prefix = len(out)
        return out

    def open_block(
        self, out: Interleaved, special_tokens: SpecialTokens, block: Block, with_text: bool
    ) -> Interleaved:
        """Appends all that the model reads before a block's frames, which `speech_end` follows."""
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
        """Returns an utterance's sequence. Word `i` ends within the first `ends[i]` frames."""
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
    """Returns the token being said as each frame ends. A word's tokens share its time evenly."""
    spoken: list[int] = []
    for word, end in zip(words, ends, strict=True):
        count = end - 1 - len(spoken)
        spoken += [word[index * len(word) // count] for index in range(count)]
    return spoken + [NO_TARGET] * (frames - len(spoken))


@register_part("unistream/time_aligned")
@dataclass(frozen=True, kw_only=True)
class TimeAlignedLayout(_TtsLayout):
    """The paper's TTS sequence: each block of words is followed by those words' own frames.

    Attributes:
        words: The number of words that a block speaks.
        lookahead: The number of further words that it shows, which return in the next block.
        max_block_frames: The most frames that a block may have. Training rejects longer blocks.
        pad_blocks: Pads the last blocks with `input_end`, so that all blocks have one shape and a
            small model can tell whether its last block holds one word or two.
        voice_frames: The longest voice prompt, in frames. A longer one is cut.
        window: The sliding attention window, in positions.
    """

    kind: Literal["time_aligned"] = "time_aligned"
    words: int = 2
    lookahead: int = 2
    max_block_frames: int = 32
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
    """A TTS sequence that alternates text and speech in a fixed ratio, until the text ends.

    Attributes:
        tokens: The number of text tokens in a block.
        frames: The number of frames that follow each block but the last.
        max_frames_per_token: The most frames for each token of the text, after which TTS stops.
        voice_frames: The longest voice prompt, in frames. A longer one is cut.
        window: The sliding attention window, in positions.
    """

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
    """VibeVoice's own TTS sequence for one speaker: all the text, then all the speech.

    Attributes:
        instruction: The system prompt.
        voice_frames: The longest voice prompt, in frames. A longer one is cut.
        window: The sliding attention window, in positions.
    """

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
        # The line is encoded whole, since a last punctuation mark shares a token with the newline.
        line = " ".join(vocab.text.decode_words([token for word in words for token in word]))
        words.clear()
        pieces = " Text input:\n", f" Speaker 0: {line}\n", " Speech output:\n"
        return Block([t for piece in pieces for t in vocab.text.encode(piece)], None, last=True)

    def frame_limit(self, tokens_read: int, frames_spoken: int) -> int:
        return min(8 * tokens_read + 32, self.window - tokens_read)

    def _block_frames(self, blocks: list[Block], ends: Sequence[int], frames: int) -> list[int]:
        return [frames]


TtsLayout = TimeAlignedLayout | FixedRatioLayout | StockLayout
