"""A small Uni-Stream, and batches with random contents."""

import numpy as np

from tests.toys import TEXT
from unistream_jax.layers.execution import Execution
from unistream_jax.layers.transformer import TransformerConfig
from unistream_jax.unistream.batches import Example, RowShape, pack_row, stack_rows
from unistream_jax.unistream.layouts import AsrLayout, TimeAlignedLayout, Vocabulary
from unistream_jax.unistream.model import HeadConfig, UniStream, UniStreamConfig
from unistream_jax.unistream.objective import DiffusionTraining, UniStreamObjective

NETWORK = UniStreamConfig(
    TransformerConfig(layers=2, width=32, heads=4, kv_heads=2, hidden=48, rope_base=100.0),
    HeadConfig(width=16, hidden=32, layers=1),
).for_text_tokens(TEXT.size)
MODEL = UniStream(NETWORK, execution=Execution(remat="full"))
VOCAB = Vocabulary(NETWORK.special_tokens, TEXT)
ASR = AsrLayout(max_block_tokens=3, window=12)
TTS = TimeAlignedLayout(max_block_frames=6, voice_frames=4, window=12)
DIFFUSION = DiffusionTraining(draws=2, feedback_noise=0.3, name_words=True)


def example(task, identifier):
    rng = np.random.default_rng(identifier)
    words = rng.integers(TEXT.size, size=(rng.integers(1, 5), 1)).tolist()
    ends = np.cumsum(rng.integers(2, 4, len(words))).tolist()
    speech = rng.normal(size=(ends[-1], 192))
    if task == "asr":
        return Example(
            identifier, ASR.build(NETWORK.special_tokens, words, ends, len(speech)), speech
        )
    sequence = TTS.build(VOCAB, words, ends, len(speech), voice_frames=2)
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
