"""Stages: data, model and losses put together."""
