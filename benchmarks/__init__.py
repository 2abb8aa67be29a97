"""jaxdrop against the best that a user would otherwise write. Run `python -m benchmarks`."""
