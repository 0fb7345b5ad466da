"""FlashTTS as a stream: text to speech tokens to mel frames to audio."""
