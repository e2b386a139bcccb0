"""What a caller asks of the planner, by keyword or through the environment."""

from typing import NamedTuple


class Request(NamedTuple):
    device: str
    """``"auto"``, ``"cpu"`` or ``"cuda"``."""
    algorithm: str
    """``"auto"``, ``"tune"``, an algorithm's name, or a configuration's."""
    why: str
    """Why the device is not left to the planner, if it is not."""

    @property
    def named(self) -> str | None:
        """The algorithm, if the caller has chosen it."""
        return None if self.algorithm in ("auto", "tune") else self.algorithm.partition(":")[0]

    @property
    def thorough(self) -> bool:
        """Whether it can end in a configuration that is on no menu."""
        return self.algorithm == "tune" or ":" in self.algorithm
