"""The episodes a store already has, so that none enters it twice."""

from collections.abc import Sequence

from replaytool.store.transaction import Transaction


def digest(length: int, checksums: Sequence[int]) -> int:
    """Equal for episodes with equal steps and final observations."""
    return hash((length, *checksums))


def read_catalog(transaction: Transaction) -> dict[str, int]:
    """Each staged episode's digest by its id, in the store's order."""
    if transaction.manifest is None:
        return {}
    tables = transaction.tables()
    ids, lengths, checksums = tables.ids, tables.lengths, tables.checksums
    return {
        episode_id: digest(length, row.tolist())
        for episode_id, length, row in zip(ids, lengths.tolist(), checksums, strict=True)
    }
