"""The one selector: by model, by timing or by name, on either device."""

from collections.abc import Iterator

from gpuconv._core.algorithm import Configuration
from gpuconv._cuda.selfcheck import UNPROVEN

from .benches import Bench
from .request import Request


class Selection:
    """The configurations that may run a call, in the order in which to try them.

    With `dry`, nothing is run to find out: unchecked tensor cores are presumed to pass.
    """

    def __init__(self, bench: Bench, request: Request, dry: bool = False) -> None:
        self._bench, self._request, self._dry = bench, request, dry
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
        return menu, "the lowest modelled cost"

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
