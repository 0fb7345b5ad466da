"""Speech tokenizers: 7.5 frames/s of acoustic latents and semantic features."""
