"""Tracks a run's evaluation losses, for early stopping and for choosing the best step."""

from moezoo.console import warn


class History(dict[int, float]):
    """A run's evaluation losses by step, in order."""

    _lost: set[int] | None = None  # None unless the result is to be the best step

    @property
    def best(self) -> int | None:
        return min(self, key=self.__getitem__, default=None)

    @property
    def choice(self) -> int | None:
        """Under output.best, the step with the lowest loss among those whose weights are still to be had."""
        if self._lost is None:
            return None
        return min((step for step in self if step not in self._lost), key=self.__getitem__, default=None)

    def choose_among(self, saved: list[int]) -> None:
        """From now on, `choice` is the best of these steps and of those to come."""
        self._lost = self.keys() - saved
        if self.best in self._lost:
            warn(f"The checkpoint of step {self.best:,}, the best so far, is gone. The best of the rest will be taken.")

    def has_stalled(self, patience: int) -> bool:
        return 0 < patience <= sum(step > (self.best or 0) for step in self)
