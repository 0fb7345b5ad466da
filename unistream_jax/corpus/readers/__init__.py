"""The readers of corpus formats, each of which yields utterances."""
