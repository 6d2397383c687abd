"""Helpers that put a name or a value from a user's file into a message, at a bounded length.

A key or a cell can be of any length, and a file can have thousands of them. The containers and
`sources.infer` use these helpers so that no message runs to kilobytes.
"""

from collections.abc import Iterable

from replaytool import system
from replaytool.wording import list_some, short_repr


def shortened(text: str, limit: int = 60) -> str:
    """Return the text, cut to `limit` characters. The last three are dots if it was cut."""
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def quoted(name: str) -> str:
    """Return a name in quotes, shortened if it is long."""
    return short_repr(name, 60)


def quoted_list(names: Iterable[str], limit: int = 8) -> str:
    """Return the first few names in quotes, and how many more there are."""
    return list_some([quoted(name) for name in names], limit)


def map_option(target: str, source: str) -> str:
    """Return `--map TARGET=SOURCE`, quoted for the user's shell."""
    return system.command_line(["--map", shortened(f"{target}={source}", 160)])
