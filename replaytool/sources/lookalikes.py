"""Recognising the format of many remote files from a sample of them.

Formats recognise a file by its first bytes, or by the names inside it. For a remote file that takes
a request or two. So while a format is detected, files whose names differ only in their numbers are
represented by the first of them, if a few others agree with it. Each file is still read as itself
afterwards, so one that differs from the rest is reported then.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from replaytool.sources.files import File, choose_representative

MIN_FILES = 12
_SAMPLED = 3
_MAGIC_BYTES = 2


def family_of(name: str) -> str:
    """Return a text that names share if they differ only in numbers or hashes, as one loop's do."""
    return re.sub(r"[0-9a-f-]{16,}|\d+", "0", name)


@contextmanager
def judging_by_samples(files: Sequence[File]) -> Iterator[None]:
    """Within the block, let one file of each large family of remote files represent the others."""
    families = defaultdict(list)
    for file in files:
        if file.remote and file.size:
            families[family_of(file.stem), file.suffix].append(file)

    @cache
    def is_uniform(key: tuple[str, str]) -> bool:
        family = families.get(key, [])
        if len(family) < MIN_FILES:
            return False
        sample = [family[n * (len(family) - 1) // (_SAMPLED - 1)] for n in range(_SAMPLED)]
        return len({(file.own_head[:_MAGIC_BYTES], file.own_zip_names) for file in sample}) == 1

    def representative(file: File) -> File:
        key = family_of(file.stem), file.suffix
        return families[key][0] if file.size and is_uniform(key) else file

    token = choose_representative.set(representative if families else None)
    try:
        yield
    finally:
        choose_representative.reset(token)
