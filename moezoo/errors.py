"""Errors that a user can put right. A message names the place, the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class MoezooError(Exception):
    """The base of every error that the user can put right."""

    reporter: int | None = None  # where several ranks raise it, the one that met it first


class UsageError(MoezooError):
    """An argument or a recipe setting is not valid."""


class ModelError(MoezooError):
    """A model, an adapter or a tokenizer cannot be found, is damaged, or is not supported."""


class ChangedFileError(ModelError):
    """A file from which weights stream is no longer the one that the run began with."""


class DataError(MoezooError):
    """A data file or one of its records cannot be used."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line  # if the message does not have it yet


class ResourceError(MoezooError):
    """The machine lacks memory, disk space, a usable device or a compiler."""


class OutputError(MoezooError):
    """A result cannot be written where it was asked for."""


class RewardError(MoezooError):
    """A reward function of the user's has failed."""


class DivergenceError(MoezooError):
    """The loss or its gradient is no longer finite."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence with the nearest known word, or with all of them if none is near."""
    choices = list(known)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def some(names: Iterable[str]) -> str:
    """Names the first few of a list that may be long."""
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
