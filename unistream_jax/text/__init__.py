"""The text tokenizer and the incremental word splitter."""
