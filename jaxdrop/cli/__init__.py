"""The `jaxdrop` command."""

import atexit
import gc
import io
import sys

import jax
import typer

from jaxdrop.cli.compilation import keep_compilations
from jaxdrop.cli.cut import cut
from jaxdrop.cli.markov import markov
from jaxdrop.cli.sweep import sweep
from jaxdrop.cli.terminal import BAD_INPUT, print_error
from jaxdrop.cli.verify import verify

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(verify)
app.command()(sweep)
app.command()(markov)
app.command()(cut)


@app.callback()
def _configure_jax() -> None:
    """The exact convergence rate of dropout training, by eigenvalue and by simulation."""
    jax.config.update("jax_enable_x64", True)
    keep_compilations()


def main() -> None:
    # Imports and traces make many objects that live to the end. Scanning them costs a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be outside the locale's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as fault:
        print_error(fault.format_message())
        sys.exit(BAD_INPUT)
