"""Uni-Stream: one causal transformer for streaming ASR and TTS.

A training step goes from `feed` (stored latents to batches) through `batches` and `layouts` (the
batch format) and `model` to `objective` (the losses). `paper` has the paper's hyperparameters.
`__init__.pyi` lists the public names, which are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
