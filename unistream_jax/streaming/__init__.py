"""Jitted decode steps and the sessions over them."""
