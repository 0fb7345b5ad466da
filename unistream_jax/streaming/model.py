"""A loaded model, from which sessions start."""

import warnings
from os import PathLike
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples
from unistream_jax.compilation import use_compilation_cache
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.locations import locate
from unistream_jax.models.unistream.config import Sampling
from unistream_jax.models.unistream.model import UniStream, cast_for_inference
from unistream_jax.streaming.asr_session import AsrSession, HeardWord
from unistream_jax.streaming.asr_step import AsrStep
from unistream_jax.streaming.tts_session import TtsSession
from unistream_jax.streaming.tts_step import TtsStep
from unistream_jax.streaming.voice import Voice, voice_prompt
from unistream_jax.weights.model_folder import ModelFolder


class StreamingModel:
    """Sessions share the weights and the compiled code, and nothing else."""

    def __init__(
        self, folder: ModelFolder, name: str = "this model", dtype: DTypeLike | None = None
    ) -> None:
        self.config, self.text, self.name = folder.config, folder.text, name
        if self.config.unistream is None or self.config.speech_tokenizer is None:
            part = "a text model" if self.config.language_model else "a speech tokenizer"
            raise UserError(f"{name}: holds {part} alone, not a Uni-Stream model")
        self._network = UniStream(self.config.unistream, dtype or compute_dtype())
        self._tokenizer = self.config.speech_tokenizer.module()
        types = {"speech_tokenizer": np.float32, "unistream": self._network.dtype}
        params = {part: cast_for_inference(folder.params[part], types[part]) for part in types}
        self._params = jax.tree.map(
            lambda x: jax.device_put(np.asarray(x)).block_until_ready(), params
        )

    @classmethod
    def open(cls, folder: str | PathLike[str]) -> Self:
        use_compilation_cache()
        return cls(ModelFolder.open(locate(folder), lazy=True), str(folder))

    def listen(self) -> AsrSession:
        """Starts a stream of speech recognition."""
        if self.config.asr is None:
            raise UserError(f"{self.name}: was not trained to transcribe")
        step = AsrStep(self._network, self._tokenizer, self.config.asr, self.text.size)
        return AsrSession(step, self._params, self.text)

    def speak(
        self, voice: Voice | None = None, *, seed: int = 0, sampling: Sampling | None = None
    ) -> TtsSession:
        """Starts a stream of speech like `voice`: an audio file, or a pair (samples, rate)."""
        if self.config.tts is None:
            raise UserError(f"{self.name}: was not trained to speak")
        step = TtsStep(self._network, self._tokenizer, self.config.tts)
        prompt = None if voice is None else voice_prompt(voice, self.config.tts.voice_frames)
        sampling = sampling or self.config.sampling
        return TtsSession(step, self._params, self.text, prompt, sampling, seed)

    def transcribe(self, samples: ArrayLike, rate: int) -> list[HeardWord]:
        """A whole clip through one session."""
        session = self.listen()
        return session.feed(samples, rate) + session.close()

    def synthesize(
        self,
        text: str,
        voice: Voice | None = None,
        *,
        seed: int = 0,
        sampling: Sampling | None = None,
    ) -> Samples:
        """A whole text through one session."""
        session = self.speak(voice, seed=seed, sampling=sampling)
        return np.concatenate([np.zeros(0, np.float32), *session.feed(text), *session.close()])

    def warm_up(self) -> None:
        """Compiles every step now, so that no stream waits for the compiler."""
        with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
            if self.config.asr:
                first_block = np.zeros(self.config.asr.frames_due(0) * FRAME_SAMPLES)
                self.transcribe(first_block, SAMPLE_RATE)
            if self.config.tts:
                tone = np.sin(np.arange(SAMPLE_RATE) / 20)
                self.synthesize(min(self.text.vocabulary or ["a"]), (tone, SAMPLE_RATE))
