"""Transcript voting, forced alignment and the merging of timestamps, as functions of arrays."""
