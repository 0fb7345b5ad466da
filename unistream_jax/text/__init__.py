"""The text tokenizer, word splitting, text normalization and the TTS text front end."""
