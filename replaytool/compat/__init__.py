"""Drop-ins and recorders for other libraries."""

from importlib.util import find_spec
from typing import Any

from replaytool.lazy import late_import


def __getattr__(name: str) -> Any:
    """Each loads on first use, as it needs its own library."""
    if name.startswith("_") or not find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return late_import(f"{__name__}.{name}")
