"""FlashTTS's stages."""
