"""The command line's types for paths and URLs, and the flag `--storage-option`."""

import json
from pathlib import Path
from typing import Any

import click

from replaytool import system
from replaytool.arguments import as_location, as_path
from replaytool.errors import ArgumentError
from replaytool.urls import Location, Url, is_url


class PathOrUrl(click.Path):
    """A local path or a URL. As a `Path`, a URL would lose a slash and become a local folder."""

    def __init__(self) -> None:
        super().__init__(path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, Url) or is_url(str(value)):
            return as_location(value)
        return super().convert(value, param, ctx)


class LocalPath(click.Path):
    """A local path. A URL is refused."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(as_path(value) if is_url(str(value)) else value, param, ctx)
        except ArgumentError as error:
            self.fail(str(error), param, ctx)


def expanded(locations: tuple[Location, ...]) -> list[Location]:
    """Return the locations with any wildcards in local paths expanded, if the shell has not."""
    found: list[Location] = []
    for location in locations:
        found += [location] if isinstance(location, Url) else system.expanded(location)
    return found


def _parse_storage_options(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any] | None:
    """Parse NAME=VALUE pairs. Dots nest a name, and a value may be true, false or a JSON object."""
    options: dict[str, Any] = {}
    for number, text in enumerate(texts, 1):
        name, equals, value = text.partition("=")
        *parents, last = name.split(".")
        inner = options
        try:
            if not equals:
                raise ValueError
            for parent in parents:
                inner = inner.setdefault(parent, {})
            flags = {"true": True, "false": False}
            inner[last] = json.loads(value) if value[:1] == "{" else flags.get(value.lower(), value)
        except (AttributeError, TypeError, ValueError):
            # The text is not quoted, because it may be a secret.
            raise click.BadParameter(
                f"Storage option number {number} is malformed. Write it as NAME=VALUE."
            ) from None
    return options or None


STORAGE_OPTION = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_storage_options,
    help="Set an option of the file system that serves a URL, such as anon=true. If the URLs "
    "have several protocols, name one, as in s3.anon=true. Repeatable.",
)
