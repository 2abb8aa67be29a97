"""jaxdrop against the best that a user would otherwise write. Run `python -m benchmarks`."""

import jax

# Here, so that it holds in every process that the runner starts.
jax.config.update("jax_enable_x64", True)
