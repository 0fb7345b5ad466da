"""A loaded model, from which sessions start."""

import warnings

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.layers.precision import compute_dtype
from unistream_jax.losses.mean_flow import MAX_STEPS
from unistream_jax.models.speech_tokenizers.interface import SpeechTokenizer
from unistream_jax.models.speech_tokenizers.spectral import SpectralTokenizer
from unistream_jax.models.unistream.config import Sampling
from unistream_jax.models.unistream.mean_flow_head import MeanFlowHead
from unistream_jax.models.unistream.model import UniStream, cast_for_inference
from unistream_jax.streaming.asr_session import AsrSession, HeardWord
from unistream_jax.streaming.asr_step import AsrStep
from unistream_jax.streaming.speaking import Speaking
from unistream_jax.streaming.tts_session import TtsSession
from unistream_jax.streaming.tts_step import TtsStep
from unistream_jax.streaming.voice import Voice, voice_prompt
from unistream_jax.weights.model_folder import ModelFolder


class StreamingModel(Speaking):
    """Sessions share the weights and the compiled code, and nothing else."""

    def __init__(
        self, folder: ModelFolder, name: str = "this model", dtype: DTypeLike | None = None
    ) -> None:
        self.config, self.text, self.name = folder.config, folder.text, name
        if self.config.unistream is None or self.config.speech_tokenizer is None:
            parts = " and ".join(f"a {part.replace('_', ' ')}" for part in self.config.networks)
            part = "a text model" if self.config.language_model else parts
            raise UserError(f"{name}: holds {part} alone, not a Uni-Stream model")
        self.sampling = self.config.sampling
        self._network = UniStream(self.config.unistream, dtype or compute_dtype())
        self._tokenizer: SpeechTokenizer = self.config.speech_tokenizer.module()
        params = dict(folder.params)
        if self.config.vocoder and isinstance(self._tokenizer, SpectralTokenizer):
            self._tokenizer = self._tokenizer.clone(vocoder_config=self.config.vocoder)
            params["speech_tokenizer"] = params["speech_tokenizer"] | {"vocoder": params["vocoder"]}
        types = {"speech_tokenizer": np.float32, "unistream": self._network.dtype}
        if self.config.mean_flow_head:
            types["mean_flow_head"] = self._network.dtype
        params = {part: cast_for_inference(params[part], types[part]) for part in types}
        self._params = jax.tree.map(
            lambda x: jax.device_put(np.asarray(x)).block_until_ready(), params
        )

    def listen(self) -> AsrSession:
        """Starts a stream of speech recognition."""
        if self.config.asr is None:
            raise UserError(f"{self.name}: was not trained to transcribe")
        step = AsrStep(self._network, self._tokenizer, self.config.asr, self.text.size)
        return AsrSession(step, self._params, self.text)

    def speak(
        self,
        voice: Voice | None = None,
        *,
        language: str | None = None,
        seed: int = 0,
        sampling: Sampling | None = None,
    ) -> TtsSession:
        """Starts a stream of speech like `voice`: an audio file, or a pair (samples, rate)."""
        if self.config.tts is None:
            raise UserError(f"{self.name}: was not trained to speak")
        sampling, student = sampling or self.sampling, self.config.mean_flow_head
        if student and (
            sampling.branch_weights != self.config.sampling.branch_weights
            or sampling.steps > MAX_STEPS
        ):
            raise UserError(
                f"{self.name}: has its guidance built in, and takes at most {MAX_STEPS} steps"
            )
        head = MeanFlowHead(student.head) if student else None
        step = TtsStep(self._network, self._tokenizer, self.config.tts, head)
        prompt = None if voice is None else voice_prompt(voice, self.config.tts.voice_frames)
        return TtsSession(step, self._params, self.text, prompt, sampling, seed, language)

    def transcribe(self, samples: ArrayLike, rate: int) -> list[HeardWord]:
        """A whole clip through one session."""
        session = self.listen()
        return session.feed(samples, rate) + session.close()

    def warm_up(self) -> None:
        """Compiles every step now, so that no stream waits for the compiler."""
        with warnings.catch_warnings(category=CutOffWarning, action="ignore"):
            if self.config.asr:
                first_block = np.zeros(self.config.asr.frames_due(0) * FRAME_SAMPLES)
                self.transcribe(first_block, SAMPLE_RATE)
        if self.config.tts:
            self.say_a_word((np.sin(np.arange(SAMPLE_RATE) / 20), SAMPLE_RATE))
