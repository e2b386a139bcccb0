"""The one protocol of every algorithm on either device: list offers, cost them, build one.

A *task* is what an algorithm is given: a problem and, on a GPU, its operands' addresses. An
algorithm's *menu* is the few offers that "auto" chooses among. A *thorough* listing adds those that
are only worth timing.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

Task = TypeVar("Task")
Built = TypeVar("Built")


class Unsupported(Exception):
    """An algorithm cannot run a task."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Offer(NamedTuple):
    """One way in which an algorithm can run one task."""

    seconds: float
    """A model's estimate, good only for ranking."""
    label: str = ""
    """Tells it from the algorithm's other offers, and means the same at any size of array."""
    variant: Any = None
    """Whatever `Algorithm.build` needs to know."""


@dataclass(frozen=True)
class Algorithm(Generic[Task, Built]):
    offers: Callable[[Task, bool], Iterable[Offer]]
    """Takes a task and whether to be thorough. It may raise `Unsupported`."""
    build: Callable[[Task, Any], Built]
    """Takes a task and the variant of one of its offers."""


class Configuration(NamedTuple):
    """An algorithm and one of its offers, as a value that can be listed, timed, stored or named."""

    algorithm: str
    label: str = ""
    seconds: float = 0.0
    on_menu: bool = True

    @property
    def name(self) -> str:
        return f"{self.algorithm}:{self.label}"


def _offers(algorithm: Algorithm[Task, Built], task: Task, thorough: bool) -> list[Offer]:
    """The cheapest first."""
    try:
        return sorted(algorithm.offers(task, thorough), key=attrgetter("seconds"))
    except Unsupported:
        return []


def configurations(
    table: Mapping[str, Algorithm[Task, Built]], task: Task, thorough: bool = False
) -> list[Configuration]:
    """Every way in which these algorithms can run a task, the cheapest first."""
    found: dict[tuple[str, str], Configuration] = {}
    for name, algorithm in table.items():
        for on_menu in (True, False) if thorough else (True,):
            for seconds, label, _ in _offers(algorithm, task, not on_menu):
                found.setdefault((name, label), Configuration(name, label, seconds, on_menu))
    return sorted(found.values(), key=attrgetter("seconds"))


def build_cheapest(algorithms: Iterable[Algorithm[Task, Built]], task: Task) -> Built:
    """Build the cheapest offer on these algorithms' menus."""
    pairs = [(offer, one) for one in algorithms for offer in _offers(one, task, False)[:1]]
    require(pairs)
    offer, algorithm = min(pairs, key=lambda pair: pair[0].seconds)
    return algorithm.build(task, offer.variant)


def build(algorithm: Algorithm[Task, Built], task: Task, wanted: Configuration) -> Built:
    """Build a configuration, or the algorithm's cheapest if that one is not on offer.

    That happens when it was chosen for a similar task, or for one of which this is a part.
    """
    offers = _offers(algorithm, task, False)
    if not wanted.on_menu:
        offers += _offers(algorithm, task, True)
    require(offers)
    offer = next((offer for offer in offers if offer.label == wanted.label), offers[0])
    return algorithm.build(task, offer.variant)
