"""The episodes a store already has, so that none enters it twice."""

from collections.abc import Sequence

import numpy as np

from replaytool.layout import manifest as layout
from replaytool.store.transaction import Transaction


def digest(length: int, checksums: Sequence[int]) -> int:
    """Equal for episodes with equal steps and final observations."""
    return hash((length, *checksums))


def read_catalog(transaction: Transaction) -> dict[str, int]:
    """Each staged episode's digest by its id, in the store's order."""
    if transaction.manifest is None:
        return {}
    ids = layout.parse_lines(transaction.read(layout.IDS))
    lengths = np.diff(np.frombuffer(transaction.read(layout.ENDS), "<i8"), prepend=0)
    checksums = np.frombuffer(transaction.read(layout.CHECKSUMS), "<u4").reshape(len(ids), -1)
    return {
        episode_id: digest(length, row.tolist())
        for episode_id, length, row in zip(ids, lengths.tolist(), checksums, strict=True)
    }
