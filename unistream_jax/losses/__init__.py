"""Losses: pure functions of arrays that return a sum and a weight."""
