"""The replay formats. `base` says what a format is, and `detection` which one a source is in."""

from replaytool.sources.registry import FORMATS

__all__ = ["FORMATS"]
