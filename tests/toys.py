"""Small models and batches with random contents."""

import jax
import numpy as np

from unistream_jax.data.asr_layout import AsrLayout
from unistream_jax.data.markers import Lexicon
from unistream_jax.data.rows import Example, RowShape, pack_row, stack_rows
from unistream_jax.data.tts_layouts import TimeAlignedLayout
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.models.speech_tokenizers.spectral import SpectralConfig
from unistream_jax.models.unistream.config import HeadConfig, UniStreamConfig
from unistream_jax.models.unistream.model import UniStream
from unistream_jax.models.unistream.objective import DiffusionTraining, UniStreamObjective
from unistream_jax.text.tokenizer import TextTokenizer

TEXT = TextTokenizer.train(["do", "re", "mi", "fa"], 280)
NETWORK = UniStreamConfig(
    TransformerConfig(layers=2, width=32, heads=4, kv_heads=2, hidden=48, rope_base=100.0),
    HeadConfig(width=16, hidden=32, layers=1),
).for_text_tokens(TEXT.size)
MODEL = UniStream(NETWORK, execution=Execution(remat="full"))
LEXICON = Lexicon(NETWORK.markers, TEXT)
SPECTRAL = SpectralConfig(
    vae_width=16,
    decoder_blocks=1,
    fine_width=8,
    fine_blocks=1,
    coarse_width=16,
    coarse_blocks=1,
    phase_rounds=2,
)
ASR = AsrLayout(max_block_tokens=3, window=12)
TTS = TimeAlignedLayout(max_block_frames=6, voice_frames=4, window=12)
DIFFUSION = DiffusionTraining(draws=2, feedback_noise=0.3, name_words=True)


def random_weights(init, seed=0):
    """Every weight random: the real initialisation zeroes whole branches, which hides errors."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        noise = rng.normal(size=leaf.shape)
        if jax.tree_util.keystr(path, simple=True).endswith("scale"):
            return np.asarray(1 + 0.2 * noise, np.float32)
        return np.asarray(noise * (leaf.shape[-2] ** -0.5 if leaf.ndim > 1 else 0.2), np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(init, jax.random.key(0)))


def example(task, identifier):
    rng = np.random.default_rng(identifier)
    words = rng.integers(TEXT.size, size=(rng.integers(1, 5), 1)).tolist()
    ends = np.cumsum(rng.integers(2, 4, len(words))).tolist()
    speech = rng.normal(size=(ends[-1], 192))
    if task == "asr":
        return Example(identifier, ASR.build(NETWORK.markers, words, ends, len(speech)), speech)
    sequence = TTS.build(LEXICON, words, ends, len(speech), voice_frames=2)
    return Example(identifier, sequence, speech, rng.normal(size=(2, 192)))


def batch(rows):
    """`rows` lists the ids of each row's examples."""
    shapes = {"asr": RowShape(64, 20, 0), "tts": RowShape(64, 32, 24)}
    return {
        task: stack_rows([pack_row([example(task, i) for i in row], shape) for row in rows])
        for task, shape in shapes.items()
    }


def objective(teachers=(), model=MODEL):
    windows = {"asr": ASR.window, "tts": TTS.window}
    teachers = dict.fromkeys(teachers, model)
    return UniStreamObjective(model, windows, 0.3, DIFFUSION, teachers)
