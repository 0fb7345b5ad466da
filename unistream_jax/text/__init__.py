"""The text tokenizer, word splitting and spoken forms."""
