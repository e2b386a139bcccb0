"""Cards that make small problems take the tiles of large ones.

Tiles are chosen by modelled cost, and the model spreads a test-sized problem thinly over a real
card's multiprocessors. So on the true card, the tests would never meet the kernels that users do.
"""

import random
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import pytest

from gpuconv._api import dispatch
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.device import Runtime


def narrow(card):
    """One multiprocessor, which any problem fills."""
    return replace(card, multiprocessors=1, bandwidth=card.bandwidth / card.multiprocessors)


@dataclass(frozen=True)
class _Erratic(Card):
    seed: int

    def seconds(self, **launch):
        return super().seconds(**launch) * 30 ** random.Random(repr((self.seed, launch))).random()


def erratic(seed):
    """Costs up to 30 times too high, at random: any tile on offer must give the right result."""
    return lambda card: _Erratic(**asdict(narrow(card)), seed=seed)


@contextmanager
def planning_for(change):
    """Plan for `change(card)` in place of the current GPU's card."""
    true_card = Runtime.card
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "card", lambda gpu: change(true_card(gpu)))
        dispatch.forget()
        try:
            yield
        finally:
            dispatch.forget()
