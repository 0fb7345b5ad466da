"""Keeps compiled programs on disk, so that a second process starts warm."""

import os
from pathlib import Path

import jax


def use_compilation_cache() -> None:
    """Leaves alone a cache that the user has set up, as with JAX_COMPILATION_CACHE_DIR."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "unistream" / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
