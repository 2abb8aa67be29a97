"""Compiling is most of a command's run, so its results are kept on disk."""

import re
import warnings
from pathlib import Path
from typing import Any

import jax
import platformdirs

# A few hundred shapes of problem. Past it JAX deletes the entries that were used least recently.
_MOST_BYTES = 2**30
_UNREADABLE = r"Error reading persistent compilation cache entry for '(\w+)'"


def _discard_unreadable_entries(folder: Path) -> None:
    """JAX warns of a damaged entry and compiles again, but never writes over it."""
    show = warnings.showwarning

    def discard_or_show(message: Any, *where: Any, **more: Any) -> None:
        if (unreadable := re.match(_UNREADABLE, str(message))) is None:
            return show(message, *where, **more)
        # The warning names the kernel, but not which of its shapes.
        for entry in folder.glob(f"{unreadable[1]}-*"):
            entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = discard_or_show


def keep_compilations() -> None:
    """A folder or a size chosen through JAX takes precedence."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdrop"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        if jax.config.values["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    _discard_unreadable_entries(Path(jax.config.values["jax_compilation_cache_dir"]))
