"""Where the pickles of earlier releases look for classes that have since moved."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from replaytool.lazy import late_import

_MOVED = {
    "conversion.verify": ("Verdict", "verification.run"),
    "store.damage": ("Finding", "verification.files"),
    "store.schema": ("Kind", "schema"),
}


def leave_forwarding_addresses() -> None:
    for old, (name, new) in _MOVED.items():
        module = sys.modules[f"replaytool.{old}"] = ModuleType(f"replaytool.{old}")
        vars(module)["__getattr__"] = partial(_forward, name, f"replaytool.{new}")


def _forward(name: str, module: str, wanted: str) -> Any:
    if wanted != name:
        raise AttributeError(wanted)
    return getattr(late_import(module), name)
