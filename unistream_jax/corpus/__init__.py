"""Turns a corpus into labelled record shards, part by part, on any number of hosts."""
