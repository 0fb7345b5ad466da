"""FlashTTS: stacked tracks, multi-token prediction and a mean-flow decoder."""
