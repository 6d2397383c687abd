"""OGBench: flat `.npz` files, whose `terminals` mark the rows of final observations."""

from collections.abc import Iterator

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Event, Format, Note, Options
from replaytool.sources.containers import NPZ
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.npy import open_npz
from replaytool.sources.decoders.rows import flags
from replaytool.sources.decoders.transitions import Boundaries
from replaytool.sources.errors import bad
from replaytool.sources.files import File
from replaytool.sources.plain import npz_dialect
from replaytool.sources.plain.reader import read_hints, understand

_KEYS = {"observations", "actions", "terminals"}


def _fits(file: File, keys: set[str]) -> bool:
    if not _KEYS <= keys <= _KEYS | {"qpos", "qvel", "button_states"}:
        return False
    try:
        with open_npz(file) as arrays:
            is_flat = arrays["terminals"].shape[1:] in ((), (1,))
            return is_flat and len({rows.shape[:1] for rows in arrays.values()}) == 1
    except BadReplayError:
        return False  # the plain reader will report it


def read(file: File, options: Options) -> Iterator[Event]:
    with NPZ.open(file, read_hints(Options())) as arrays:
        found = understand(arrays)
        last = flags(arrays["terminals"])
        if len(last) != found.length:
            raise bad(file, f"'terminals' has {len(last)} rows for {found.length} actions")
        split = "validation" if file.stem.endswith("-val") else "train"
        boundaries = Boundaries(last, np.zeros_like(last), np.zeros_like(last))
        yield from transitions.episodes_with_final_rows(
            file.stem, found.columns, boundaries, None, found.metadata | {"split": split}
        )
    yield found.note()
    yield Note(
        "Read as OGBench, where 'terminals' marks the row of a final observation. If it marks "
        "your last action instead, pass --format npz"
    )
    yield Note(
        "Filler actions dropped, one in the row of each final observation", int(last[:-1].sum()) + 1
    )


FORMAT = Format("ogbench", npz_dialect(_fits, read))
