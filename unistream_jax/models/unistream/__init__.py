"""Uni-Stream: one causal transformer with a text head and a diffusion head."""
