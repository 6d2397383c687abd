"""Convert recorded reinforcement-learning episodes once, then read training batches from them.

replaytool reads "replays" (files of episodes from Minari, D4RL, LeRobot, RLlib, MineRL and many
others) and writes a "store": a Zarr folder with one array for each field, such as "action" or
"observation/image". A batch is a dict of NumPy arrays. Reading starts no worker processes, and
there is nothing to close.

    import replaytool

    replaytool.convert("replays/", "data.zarr")
    store = replaytool.open_store("data.zarr")
    for batch in store.transitions().batches(256):
        print(batch["action"].shape, batch["reward"].mean())

To make a store:
    inspect        Preview how replays would be read, without writing anything.
    convert        Convert replays into a store.
    create_store   Write episodes from your own code.
    add_field      Add a computed field to an existing store.
    verify         Check a store for damage, and compare it with its replays.

To use a store:
    open_store     Open a `Store`, which gives episodes, transitions and sequences of steps.
    mix            Draw batches from several stores, even those of different robots.
    normalize      Scale a batch with the statistics of a store. `unnormalize` undoes that.
    export         Write a store in another library's format.

For online training, `ReplayBuffer` is a replay buffer that lives on disk. `replaytool.compat` has
adapters for Gymnasium, Stable-Baselines3 and other libraries.

Errors derive from `ReplayError`, and warnings from `ReplayWarning`. Call `help` on any of these
names for details, or run `replaytool --help` for the command line.
"""

from typing import TYPE_CHECKING, Any

from replaytool.errors import ReplayError, ReplayWarning
from replaytool.fields import Field
from replaytool.lazy import late_import
from replaytool.pickle_aliases import install_pickle_aliases
from replaytool.reader.batches import Batches
from replaytool.reader.episodes import Episode
from replaytool.reader.goals import Goal
from replaytool.reader.lanes import Lanes
from replaytool.reader.mixtures import Mixture, mix
from replaytool.reader.normalization import normalize, unnormalize
from replaytool.reader.sequences import Sequences
from replaytool.reader.statistics import load_statistics, save_statistics
from replaytool.reader.store import Store, open_store
from replaytool.reader.transitions import Transitions
from replaytool.version import VERSION

if TYPE_CHECKING:
    from replaytool.buffer.memory import ReplayBuffer
    from replaytool.conversion.inspection import Inspection, inspect
    from replaytool.conversion.report import Message, Report
    from replaytool.conversion.run import convert
    from replaytool.exporters.run import export
    from replaytool.sources.base import Format
    from replaytool.store.add_field import add_field
    from replaytool.store.writer import Writer, create_store
    from replaytool.verification.files import Finding
    from replaytool.verification.run import Verdict, verify

__version__ = VERSION
__all__ = [
    "Batches",
    "Episode",
    "Field",
    "Finding",
    "Format",
    "Goal",
    "Inspection",
    "Lanes",
    "Message",
    "Mixture",
    "ReplayBuffer",
    "ReplayError",
    "ReplayWarning",
    "Report",
    "Sequences",
    "Store",
    "Transitions",
    "Verdict",
    "Writer",
    "add_field",
    "convert",
    "create_store",
    "export",
    "inspect",
    "load_statistics",
    "mix",
    "normalize",
    "open_store",
    "save_statistics",
    "unnormalize",
    "verify",
]

# These names are imported on first use, so that a process that only reads imports only NumPy.
_LAZY = {
    "Finding": "replaytool.verification.files",
    "Format": "replaytool.sources.base",
    "Inspection": "replaytool.conversion.inspection",
    "Message": "replaytool.conversion.report",
    "ReplayBuffer": "replaytool.buffer.memory",
    "Report": "replaytool.conversion.report",
    "Verdict": "replaytool.verification.run",
    "Writer": "replaytool.store.writer",
    "add_field": "replaytool.store.add_field",
    "convert": "replaytool.conversion.run",
    "create_store": "replaytool.store.writer",
    "export": "replaytool.exporters.run",
    "inspect": "replaytool.conversion.inspection",
    "verify": "replaytool.verification.run",
}

install_pickle_aliases()


def __getattr__(name: str) -> Any:
    if name == "compat":
        return late_import("replaytool.compat")
    if name not in _LAZY:
        raise AttributeError(f"module 'replaytool' has no attribute {name!r}")
    return getattr(late_import(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
