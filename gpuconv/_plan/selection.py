"""The one selector: by model, by timing or by name, on either device."""

from collections.abc import Iterator

from gpuconv._core.algorithm import Configuration
from gpuconv._cuda.selfcheck import UNPROVEN

from . import tuning
from .benches import Bench
from .request import Request


class Selection:
    """The configurations that may run a call, in the order in which to try them.

    With `dry`, nothing is run to find out: unchecked tensor cores are presumed to pass. With
    `part_bytes`, tuning uses a sample of the problem that is no larger than that.
    """

    def __init__(
        self, bench: Bench, request: Request, dry: bool = False, part_bytes: int | None = None
    ) -> None:
        self._bench, self._request, self._dry, self._part_bytes = bench, request, dry, part_bytes
        self.lasting = True
        """Whether it may be remembered: not if a better choice could not be checked just now."""
        found = bench.configurations(request.thorough)
        self.listed = [one for one in found if not dry or self._trusted(one)]
        """Those that "auto" leaves alone come last."""
        self.listed.sort(key=lambda one: one.algorithm in UNPROVEN)
        self._order, self.reason = self._ordered()
        self.first = next(iter(self), None) or self._refuse()

    def _ordered(self) -> tuple[list[Configuration], str]:
        asked = self._request.algorithm
        if self._request.named:
            named = [one for one in self.listed if asked in (one.algorithm, one.name)]
            return named, "asked for by name"
        menu = [one for one in self.listed if one.on_menu and one.algorithm not in UNPROVEN]
        if asked == "auto" or len(self.listed) == 1 or self._bench.problem.empty:
            return menu, "the lowest modelled cost"
        if fastest := self._fastest():
            return [fastest, *menu], "the fastest when timed"
        self.lasting = False
        return menu, "the lowest modelled cost, until it has been timed"

    def _fastest(self) -> Configuration | None:
        bench, listed = self._bench, self.listed
        if self._part_bytes and bench.problem.nbytes > self._part_bytes:
            bench = bench.for_problem(tuning.sample(bench.problem, self._part_bytes))
            able = {one.algorithm for one in listed}
            listed = [one for one in bench.configurations(True) if one.algorithm in able]
        if self._dry:
            return tuning.remembered(bench, listed)
        return tuning.winner(bench, listed, self._trusted)

    def _trusted(self, configuration: Configuration) -> bool:
        verdict = self._bench.trusts(configuration.algorithm, check=not self._dry)
        self.lasting &= verdict is not None
        return self._dry if verdict is None else verdict

    def __iter__(self) -> Iterator[Configuration]:
        """Tensor cores are checked only when their turn comes."""
        return filter(self._trusted, self._order)

    def _refuse(self) -> Configuration:
        asked, distrusted = self._request.algorithm, {one.algorithm for one in self._order}
        names = dict.fromkeys(c.algorithm for c in self.listed if c.algorithm not in distrusted)
        error = ValueError(
            f"algorithm={asked!r} cannot run this call on {self._bench.device!r}; "
            f"use 'auto', 'tune' or one of {', '.join(map(repr, names))}"
        )
        if distrusted and self.lasting:
            error.add_note(f"{asked!r} failed its check on this GPU")
        elif distrusted:
            error.add_note(
                f"{asked!r} cannot be checked during graph capture or on a full GPU; "
                "call it once before"
            )
        raise error
