"""Three short episodes, written in each format as the program that owns it would write them.

A builder fills an empty folder, and returns the `Reading` that each episode must have in a store.
"""

from builders import arrays, datasets, games, mushroom, rllib, robots, saved, unity
from builders.story import BUILDERS

__all__ = [
    "BUILDERS",
    "arrays",
    "datasets",
    "games",
    "mushroom",
    "rllib",
    "robots",
    "saved",
    "unity",
]
