"""Transcript voting, word times and their merging. Arrays in, and no models."""
