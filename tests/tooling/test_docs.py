"""Every ```python block of the README and the docs runs, a page's blocks in one namespace."""

import ast
import re
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.devices import simulated_gpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"dask", "distributed", "torch", "zarr"}
"""A page that imports one of these is skipped without it. Any other missing import is a fault."""


def blocks(page):
    """The syntax tree of each block, with the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        above = "\n" * text.count("\n", 0, match.start(1))
        yield ast.parse(above + textwrap.dedent(match[1]), str(page))


def imported(tree):
    """Every part of every imported name, so that `gpuconv.torch` counts as torch."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = getattr(node, "module", None) or "", *(alias.name for alias in node.names)
            names.update(part for name in dotted for part in name.split("."))
    return names


def run_page(page):
    trees, namespace = list(blocks(page)), {"__name__": "__main__"}
    for name in OPTIONAL & set().union(*map(imported, trees)):
        pytest.importorskip(name)
    first_on_gpu = next((tree for tree in trees if "cupy" in imported(tree)), None)
    with ExitStack() as stack:
        for tree in trees:
            if tree is first_on_gpu:
                stack.enter_context(simulated_gpu())
            exec(compile(tree, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_a_broken_example_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nzero = 0\n```\n\n- A list:\n\n  ```python\n  1 / zero\n  ```\n")
    with pytest.raises(ZeroDivisionError) as raised:
        run_page(page)
    assert raised.traceback[-1].lineno + 1 == 8
