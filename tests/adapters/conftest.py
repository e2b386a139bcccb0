"""What the tests of the stand-ins count."""

import pytest

from gpuconv._api import dispatch


@pytest.fixture
def products(monkeypatch):
    """The multiplications that each call of the core is asked for, as the calls are made."""
    counted, run = [], dispatch.run

    def counting(*invocation):
        counted.append(dispatch.plan(dispatch.Invocation(*invocation)).problem.products)
        return run(*invocation)

    monkeypatch.setattr(dispatch, "run", counting)
    return counted
