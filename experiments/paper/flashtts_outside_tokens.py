"""The same FlashTTS on speech tokens and speaker vectors made elsewhere, as the paper's were.

    unistream train experiments/paper/flashtts_outside_tokens.py --data DATA \\
        --workdir runs/flashtts tokens.outside=FOLDER

docs/flashtts.md describes FOLDER. It has not run at this size.
"""

from unistream_jax.flashtts.paper import paper_flashtts
from unistream_jax.recipes.experiment import Experiment


def experiment() -> Experiment:
    return paper_flashtts(outside_tokens="tokens")
