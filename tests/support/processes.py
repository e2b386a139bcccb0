"""Fresh interpreters, for what must not leak into the one that runs the tests."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PATIENCE = 120
"""Seconds after which a child is taken to hang."""


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", dedent(code)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child):
    """What the child printed. It must succeed."""
    with child:
        try:
            output, errors = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
    assert child.returncode == 0, f"exit status {child.returncode}\n{errors}"
    return output


def run_python(code, **environment):
    return finish(start_python(code, **environment))
