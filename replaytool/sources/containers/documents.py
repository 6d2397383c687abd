"""The container for JSON and JSON Lines files.

Usually the whole file is parsed in memory, and `trees` then finds the arrays in the result. A large
file with one step in each line is parsed in blocks instead, which `spill` joins. If its blocks turn
out not to be alike, it is parsed whole after all, so both ways give the same arrays.
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.spill import Cells, spill_columns
from replaytool.sources.containers.trees import MAX_UNUSED_RAGGED_ROWS, TreeWalker, arrays_in
from replaytool.sources.decoders.text import text_of
from replaytool.sources.decoders.views import View, gaps_of, problem_of
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File, last_loaded

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_MIN_STREAMED_BYTES = 8 << 20
_BLOCK_CHARACTERS = 1 << 20
_MAX_STEP_CHARACTERS = 4 << 20


class _NotStreamableError(Exception):
    """The file has to be parsed whole."""


@last_loaded
def _load_json(file: File) -> tuple[Any, int]:
    """Return a file's parsed content, and its length in characters.

    A JSON Lines file, or any other with several documents in a row, gives a list of them.
    """
    with text_of(file) as stream:
        text = stream.read()
    decoder = json.JSONDecoder()
    documents = []
    position = 0
    while start := _NOT_SPACE.search(text, position):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except RecursionError as error:
            cause = "the JSON is nested too deeply to be parsed"
            raise MalformedError(cause, "Write the episodes with fewer levels") from error
        documents.append(document)
    is_json_lines = re.search(r"\.(jsonl|ndjson)", file.location.name, re.I)
    if len(documents) == 1 and not is_json_lines:
        return documents[0], len(text)
    return documents, len(text)


def _line_blocks(file: File) -> Iterator[tuple[list[Any], int]]:
    """Yield the parsed lines in blocks, each with its length in characters.

    A block has at least two lines, because `trees` may take a single dict for an episode.
    """
    block: list[Any] = []
    size = 0
    with text_of(file) as text:
        lines = iter(partial(text.readline, _MAX_STEP_CHARACTERS), "")
        for line in filter(_NOT_SPACE.search, lines):
            try:
                block.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise _NotStreamableError from error
            size += len(line)
            if size > _BLOCK_CHARACTERS and len(block) >= 4:
                yield block[:-2], size
                block = block[-2:]
                size = 0
    yield block, size


@contextmanager
def _stream_steps(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a file that has a dict for one step in each line, or raise `_NotStreamableError`."""
    walker = TreeWalker(hints, max_ragged_rows=0)
    unusable_names = set()

    def parse(steps: list[Any], size: int) -> dict[str, Cells]:
        if len(steps) < 2 or not all(isinstance(step, dict) for step in steps):
            raise _NotStreamableError
        arrays = walker.walk(steps, max(size, _BLOCK_CHARACTERS))
        is_alike = walker.is_consistent and not walker.varied_actions
        if not is_alike or not arrays or not arrays.keys() <= walker.order.keys():
            raise _NotStreamableError
        block = {}
        for name, rows in arrays.items():
            if problem := problem_of(rows):
                unusable_names.add(name)
                block[name] = Cells(len(steps), problem=problem)
            elif 0 in rows.shape:
                raise _NotStreamableError
            else:
                block[name] = Cells(len(steps), rows[:], gaps_of(rows))
        return block

    blocks = itertools.islice(_line_blocks(file), 1 if hints.is_preview else None)
    with spill_columns(itertools.starmap(parse, blocks)) as columns:
        contents = Contents()
        for name in sorted(columns, key=walker.order.__getitem__):
            rows = columns[name]
            assert isinstance(rows, View)
            if rows.problem:
                # As a whole, the column may still be readable, for example as ragged rows.
                is_short = rows.shape[0] <= MAX_UNUSED_RAGGED_ROWS and not hints.is_preview
                if is_short or name not in unusable_names or hints.is_step_data(name):
                    raise _NotStreamableError
            contents[name] = replace(rows, is_listed=not rows.problem)
        yield contents


@contextmanager
def open_json(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a JSON or JSON Lines file, which may be gzipped."""
    with blaming(file), ExitStack() as stack:
        contents = None
        if file.size >= _MIN_STREAMED_BYTES and not hints.json_names:
            with suppress(_NotStreamableError):
                contents = stack.enter_context(_stream_steps(file, hints))
        if contents is None:
            tree, size = _load_json(file)
            contents = arrays_in(tree, size, hints)
        yield contents
