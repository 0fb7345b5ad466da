"""Networks that belong to no one system: speech tokenizers, the vocoder and the aligner."""
