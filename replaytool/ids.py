"""Matching episode ids against the globs that users write."""

from fnmatch import fnmatchcase


def matches(episode_id: str, pattern: str) -> bool:
    """Whether `pattern` fits the id, or a run of its `/`-separated parts.

    The pattern is tried as plain text too, so that brackets in a name need no escaping.
    """
    padded = f"/{episode_id}/"
    return f"/{pattern}/" in padded or fnmatchcase(padded, f"*/{pattern}/*")
