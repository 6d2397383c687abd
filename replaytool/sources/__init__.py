"""Readers that turn recorded replays into episodes.

A *source* is the file, folder or archive that a user passes to `convert`, and a *format* is the
code that reads one library's replays. `scan` lists the files of a source, and `detection` asks each
format in `registry` which of them it can read. `base` defines what a format must provide.

`formats` has the formats of known libraries. For arrays that users saved in a layout of their own,
`containers` opens the file, `infer` works out a recipe, and `recipe` applies it. `decoders` has the
file parsers that all of them share.
"""

from replaytool.sources.registry import FORMATS

__all__ = ["FORMATS"]
