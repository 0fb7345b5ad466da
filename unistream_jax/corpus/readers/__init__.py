"""One reader per corpus format, each yielding utterances, and the synthetic corpora."""
