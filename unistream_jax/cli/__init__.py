"""One file per command; parses and prints."""
