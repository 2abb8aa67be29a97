"""The `jaxdrop` command."""

import jax
import platformdirs
import typer

from jaxdrop.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(verify)


@app.callback()
def _configure_jax() -> None:
    """The exact convergence rate of dropout training, by eigenvalue and by simulation."""
    jax.config.update("jax_enable_x64", True)
    # Compiling is most of a run, so keep it for the next one. JAX's own settings take precedence.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdrop"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def main() -> None:
    app()
