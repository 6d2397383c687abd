"""Helpers that format sizes, counts, values and lists of names for messages and printed output."""


def size_text(count: float) -> str:
    """Return a number of bytes in decimal units, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    """Return a count and its noun, such as "1 file" or "1,200 files". The plural just adds an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_some(names: list[str], limit: int = 4) -> str:
    """Return the first `limit` names and a count of the rest, such as "a, b and 7 more"."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def short_repr(value: object, limit: int = 120) -> str:
    """Return `repr(value)`, with its middle replaced by "..." if it is longer than `limit`."""
    text = repr(value)
    if len(text) <= limit:
        return text
    half = (limit - 3) // 2
    return f"{text[:half]}...{text[-half:]}"
