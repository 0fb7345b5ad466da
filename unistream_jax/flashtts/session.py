"""A loaded FlashTTS, and its streaming sessions."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from unistream_jax.audio import phase
from unistream_jax.audio.mel import MELS_PER_FRAME, MELS_PER_TOKEN, TOKEN_SAMPLES
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples, frame_count
from unistream_jax.data.speaker_crops import clip_frames
from unistream_jax.errors import UserError, first_line
from unistream_jax.flashtts.mel_stream import MelBatch, MelStep, MelStream
from unistream_jax.flashtts.model import MtpHeads, TokenSampling, TrackModel
from unistream_jax.flashtts.semantic_tokenizer import SemanticTokenizer
from unistream_jax.flashtts.token_step import TokenStep
from unistream_jax.flashtts.token_stream import Drafting, TokenBatch, TokenStream
from unistream_jax.flashtts.token_to_mel import BLOCK_TOKENS, TokenToMel
from unistream_jax.layers.execution import cast_for_inference, on_device
from unistream_jax.serving.arguments import Voice, of_type, voice_prompt
from unistream_jax.serving.inference_params import Precision, activation_dtype, inference_params
from unistream_jax.serving.mel_player import LogMel, MelPlayer
from unistream_jax.serving.pool import Pool, check_slots
from unistream_jax.serving.tts import BaseTtsSession, TtsModel, checked_options, warming_up
from unistream_jax.speech.vocoder import Vocoder
from unistream_jax.weights.model_folder import ModelFolder

Parts = tuple[TokenStream, MelStream, MelPlayer]


@dataclass(frozen=True)
class Latency:
    """Seconds from the session's start to its first audio, and the three parts of that."""

    first_token: float  # Waiting for the first text token.
    language_model: float  # Making the first packet's speech tokens, and waiting for their text.
    decoder: float  # From tokens to audio.
    first_packet: float


class FlashPool(Pool["FlashSession"]):
    """The language model and the mel decoder run on one batch. Each stream has its own player."""

    def __init__(
        self,
        parts: Callable[[Any, str | None, int], Parts],
        tokens: TokenBatch,
        mel: MelBatch,
        slots: int,
    ) -> None:
        super().__init__(slots)
        self._parts, self._tokens, self._mel = parts, tokens, mel

    def speak(
        self, voice: Any = None, *, language: str | None = None, seed: int = 0
    ) -> "FlashSession":
        """`voice` may also be a speaker vector, or its .npy file."""
        return FlashSession(self, *self._parts(voice, *checked_options(language, seed)))

    def _advance(self, sessions: list["FlashSession"]) -> None:
        self._tokens.fill({session.slot: session.tokens for session in sessions}, BLOCK_TOKENS)
        started = time.perf_counter()
        blocks = {x.slot: (x.mel, block) for x in sessions if (block := x.next_block()) is not None}
        frames = self._mel.feed(blocks) if blocks else {}
        for session in (session for session in sessions if session.slot in frames):
            session.receive(frames[session.slot])
        for session in sessions:
            session.play(started)


class FlashSession(BaseTtsSession):
    def __init__(
        self, pool: FlashPool, tokens: TokenStream, mel: MelStream, player: MelPlayer
    ) -> None:
        self.tokens, self.mel, self._player = tokens, mel, player
        self._text_is_late, self._all_decoded, self._frames = True, False, list[LogMel]()
        self._samples, self._started, self._decoding = 0, time.perf_counter(), 0.0
        self._first_token: float | None = None
        self.latency: Latency | None = None
        super().__init__(pool)

    def _put(self, text: str) -> None:
        try:
            self.tokens.text.feed(text)
        finally:  # A refusal, too, may pass on words that were waiting.
            self._note_text()

    def _end(self) -> None:
        self.tokens.text.close()
        self._ended = True
        self._note_text()

    @property
    def ready(self) -> bool:
        return not (self.finished or self._text_is_late)

    @property
    def seconds_spoken(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def drafting(self) -> Drafting:
        return self.tokens.drafting

    def _note_text(self) -> None:
        self._text_is_late = False
        if self._first_token is None and self.tokens.text.segments:
            self._first_token = time.perf_counter() - self._started

    def next_block(self) -> list[int] | None:
        """None while the text is late, and once all frames are out."""
        made, self.cut_offs = self.tokens.tokens, self.tokens.cut_offs
        self._text_is_late = len(made) < BLOCK_TOKENS and not self._ended
        self._all_decoded = self._ended and not (made or self.mel.owed)
        return None if self._text_is_late or self._all_decoded else made[:BLOCK_TOKENS]

    def receive(self, frames: LogMel) -> None:
        del self.tokens.tokens[:BLOCK_TOKENS]
        self._frames.append(frames)

    def play(self, decoding_since: float) -> None:
        if self._frames:
            frames, self._frames = np.concatenate(self._frames), []
            self._give(self._player.feed(frames), decoding_since)
        elif self._all_decoded:
            self._give(self._player.close(), decoding_since)
            self.finished = True

    def _give(self, audio: Samples, decoding_since: float) -> None:
        self._decoding += time.perf_counter() - decoding_since
        if len(audio):
            self._samples += len(audio)
            self.latency = self.latency or self._latency()
            self._output.append(np.clip(audio, -1, 1))

    def _latency(self) -> Latency:
        total, first = time.perf_counter() - self._started, self._first_token or 0.0
        return Latency(first, total - first - self._decoding, self._decoding, total)


Vector = Float[np.ndarray, " speaker"]


@functools.partial(jax.jit, static_argnums=0)
def _speaker(tokenizer: SemanticTokenizer, params: PyTree, log_mel: Array) -> Array:
    return tokenizer.with_params(params).speaker(log_mel[None])[0]


class FlashTts(TtsModel):
    token_step = TokenStep

    def __init__(
        self, folder: ModelFolder, name: str = "this model", precision: Precision = "auto"
    ) -> None:
        self.config, self.text, self.name = folder.config, folder.text, name
        config, self._dtype = folder.config, activation_dtype(precision)
        if not (config.flashtts and config.token_to_mel):
            raise UserError(f"{name}: holds only a part of a FlashTTS model; use the export")
        self.layout, self.sampling = config.flashtts.layout, config.token_sampling
        self._model = TrackModel(config.flashtts, self._dtype)
        self._decoder = TokenToMel(config.token_to_mel, self._dtype)
        self._params = {}
        for part in config.networks:
            if part in ("flashtts", "draft_heads"):
                self._params[part] = inference_params(folder.params[part], precision)
            else:
                dtype = np.dtype("float32") if part == "vocoder" else self._dtype
                self._params[part] = on_device(cast_for_inference(folder.params[part], dtype))

    def speakers(self, slots: int, sampling: TokenSampling | None = None) -> FlashPool:
        settings = of_type(sampling or self.sampling, TokenSampling, "sampling")
        tokens = self.token_batch(slots := check_slots(slots), settings)

        def parts(voice: Voice | Vector | None, language: str | None, seed: int) -> Parts:
            speaker, row = self.speaker(voice), self.layout.language_row(language)
            stream = TokenStream(tokens.step, self.text, speaker, row, seed)
            return stream, MelStream(speaker, seed), self.player()

        return FlashPool(parts, tokens, self.mel_batch(slots, settings), slots)

    def speaker(self, voice: Voice | Vector | None) -> Vector:
        """With no voice, that of the first utterance in training."""
        if voice is None:
            return np.array(self.config.default_speaker, np.float32)
        if isinstance(voice, str | PathLike) and Path(voice).suffix.lower() == ".npy":
            voice = _read_vector(Path(voice))
        if hasattr(voice, "shape") or _is_list_of_floats(voice):
            size, vector = self.layout.speaker_features, np.asarray(voice).squeeze()
            usable = vector.dtype.kind == "f" and np.isfinite(vector).all() and vector.any()
            if vector.shape != (size,) or not usable:
                raise UserError(
                    f"a speaker vector is {size} finite floats, not all 0; "
                    "pass audio as a pair (samples, rate)"
                )
            return vector.astype(np.float32)
        if (config := self.config.semantic_tokenizer) is None:
            raise UserError(
                f"{self.name}: learned from outside speaker vectors; give one as the voice"
            )
        prompt = voice_prompt(voice, frame_count(config.voice_tokens * TOKEN_SAMPLES))
        frames = config.voice_tokens * MELS_PER_TOKEN
        log_mel = clip_frames(prompt, on_mel=True)[:frames]
        padded = np.pad(log_mel, ((0, frames - len(log_mel)), (0, 0)))
        tokenizer = SemanticTokenizer(config, self._dtype)
        return np.asarray(_speaker(tokenizer, self._params["semantic_tokenizer"], padded))

    def token_batch(self, slots: int, sampling: TokenSampling) -> TokenBatch:
        drafts = self.config.draft_heads
        available = drafts.heads if drafts else 0
        heads = available if sampling.heads is None else sampling.heads
        if not 0 <= heads <= available:
            raise UserError(f"{self.name}: has {available} draft head(s), not {heads}")
        step = self.token_step(self._model, MtpHeads(drafts) if drafts else None, heads, sampling)
        params = {part: self._params.get(part) for part in ("flashtts", "draft_heads")}
        return TokenBatch(step, params, slots)

    def mel_batch(self, slots: int, sampling: TokenSampling) -> MelBatch:
        step = MelStep(self._decoder, sampling.steps)
        return MelBatch(step, self._params["token_to_mel"], slots, sampling.noise)

    def player(self) -> MelPlayer:
        if self.config.vocoder is None:
            return MelPlayer.by_phase(phase.ROUNDS, MELS_PER_FRAME)
        vocoder = Vocoder(self.config.vocoder, self._dtype)
        return MelPlayer.by_vocoder(vocoder, self._params["vocoder"], BLOCK_TOKENS * MELS_PER_TOKEN)

    def warm_up(self, slots: int = 1) -> None:
        """Compiles every step now, so that no stream waits for the compiler."""
        text, voice, _ = self.warm_up_request()
        with warming_up():
            session = self.speakers(slots).speak(voice if self.config.semantic_tokenizer else None)
            _ = *session.feed(text), *session.close()


def _is_list_of_floats(voice: object) -> bool:
    return isinstance(voice, list | tuple) and all(isinstance(x, float) for x in voice)


def _read_vector(path: Path) -> np.ndarray:
    try:
        return np.array(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: is no array of numbers ({first_line(error)})") from None
