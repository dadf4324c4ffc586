"""Tracks a run's evaluation losses, for early stopping and for choosing the best step."""

from moezoo.console import warn


class History(dict[int, float]):
    """Maps each evaluated step of a run to its loss, in order."""

    _lost: set[int] | None = None  # None unless the result is to be the best step

    @property
    def best(self) -> int | None:
        return min(self, key=self.__getitem__, default=None)

    @property
    def choice(self) -> int | None:
        """Returns the step with the lowest loss whose weights can still be had, or None without output.best."""
        if self._lost is None:
            return None
        return min((step for step in self if step not in self._lost), key=self.__getitem__, default=None)

    def choose_among(self, saved: list[int]) -> None:
        """Limits `choice` to these saved steps and the steps to come."""
        self._lost = self.keys() - saved
        if self.best in self._lost:
            warn(f"The checkpoint of step {self.best:,}, the best so far, is gone. The best of the rest will be taken.")

    def has_stalled(self, patience: int) -> bool:
        return 0 < patience <= sum(step > (self.best or 0) for step in self)
