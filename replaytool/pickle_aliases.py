"""Aliases that let the pickles of earlier releases find classes whose modules have since moved.

A pickle names the module of each class in it. Importing replaytool installs these aliases.
"""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from replaytool.lazy import late_import

# For each old module, the present module of each class that pickles look for in it.
_MOVED = {
    "conversion.export": {"Exported": "exporters.run"},
    "conversion.verify": {"Verdict": "verification.run"},
    "sources.plain.outline": {"Entry": "sources.infer.preview", "Outline": "sources.infer.preview"},
    "store.damage": {"Finding": "verification.files"},
    "store.schema": {"Kind": "schema"},
}


def install_pickle_aliases() -> None:
    """Register a stand-in for each old module, which imports a class when it is asked for."""
    for old_name, homes in _MOVED.items():
        module = ModuleType(f"replaytool.{old_name}")
        vars(module)["__getattr__"] = partial(_moved_class, homes)
        sys.modules[module.__name__] = module


def _moved_class(homes: Mapping[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(late_import(f"replaytool.{homes[name]}"), name)
