"""The same FlashTTS on speech tokens and speaker embeddings made elsewhere, as the paper's were.

    unistream train experiments/paper/flashtts_outside_tokens.py --data DATA \\
        --workdir runs/flashtts tokens.outside=FOLDER

docs/flashtts.md describes FOLDER. It has not run at this size.
The hyperparameters are in unistream_jax/flashtts/paper.py.
"""

import unistream_jax as us
from unistream_jax import flashtts


def experiment() -> us.Experiment:
    return flashtts.paper_flashtts(outside_tokens="tokens")
