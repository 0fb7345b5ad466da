"""FlashTTS at the paper's size, from Qwen2.5-0.5B, with a tokenizer and a vocoder of its own.

    unistream train experiments/paper/flashtts.py --data DATA --workdir runs/flashtts

For eight GPUs. It has not run at this size. The paper trains on 300,000 hours in six languages, and
reports 2.2 to 2.6% WER on Seed-TTS test-en.
"""

from unistream_jax.flashtts.paper import paper_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_flashtts()
