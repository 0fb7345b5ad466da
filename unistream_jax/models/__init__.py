"""Configs, modules and presets."""
