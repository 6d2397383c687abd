"""A drop-in for `minerl.data`: write `from replaytool.compat import minerl`."""

from replaytool.compat.minerl import data

__all__ = ["data"]
