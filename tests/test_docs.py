import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import jax
import pytest
import typer
from matplotlib import pyplot

from jaxdrop.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
COMMANDS = typer.main.get_command(app).commands
PACKAGES = [
    "jaxdrop",
    "jaxdrop.approximation",
    "jaxdrop.clustering.cut",
    "jaxdrop.clustering.markov",
    "jaxdrop.data",
    "jaxdrop.diagnostics",
    "jaxdrop.plots",
    "jaxdrop.sweeps",
]


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def shell_examples():
    for text in PAGES.values():
        for line in "".join(blocks("sh", text)).replace("\\\n", "").splitlines():
            if line.startswith("jaxdrop "):
                yield shlex.split(line, comments=True)[1:]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks("python", text)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    script = "\n".join(blocks("python", PAGES[page]))
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(compile(script, page, "exec"), {"__name__": "example"})
    pyplot.close("all")


@pytest.mark.parametrize("words", list(shell_examples()), ids=" ".join)
def test_the_shell_examples_parse(words):
    name, *arguments = words
    COMMANDS[name].make_context(name, arguments)


def test_every_option_that_the_docs_name_exists():
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    options = {name for one in parameters for name in one.opts + one.secondary_opts}
    for page, text in PAGES.items():
        if page != "docs/benchmarks.md":  # its options are the benchmark runner's
            assert set(re.findall(r"`(--[a-z-]+)", text)) <= options | {"--help"}, page


def test_the_readme_lists_every_page_and_notebook():
    links = set(re.findall(r"\]\(([^)#]+)", PAGES["README.md"]))
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    assert {file.relative_to(ROOT).as_posix() for file in files} - links == {"docs/index.md"}
    assert not [link for link in links if "://" not in link and not (ROOT / link).exists()]


@pytest.mark.parametrize("name", PACKAGES)
def test_the_api_reference_has_every_public_name(name):
    """A package's entry covers its `__all__`, less the names that it shares with a module."""
    entries = set(re.findall(r"^::: (\S+)", "\n".join(PAGES.values()), re.MULTILINE))
    package = importlib.import_module(name)
    assert name in entries
    for shared in {module.name for module in pkgutil.iter_modules(package.__path__)}:
        if shared in package.__all__:
            assert {f"{name}.{shared}", f"{name}.{shared}.{shared}"} & entries
