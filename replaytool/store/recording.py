"""A store that is written episode by episode, and committed as it grows."""

import itertools
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayError
from replaytool.layout.manifest import ending_of
from replaytool.schema import Schema, Values, difference, kinds_of, schema_of
from replaytool.store.blueprint import Compress, check_compression, compressed_fields, empty_store
from replaytool.store.catalog import digest, read_catalog
from replaytool.store.parts import Chosen
from replaytool.store.spool import Draft, Spool, metadata_text
from replaytool.store.transaction import Transaction

COMMIT_SECONDS = 5.0
COMMIT_BYTES = 512 << 20
_IDLE_PER_COMMIT = 20  # on a slow disk, commits take at most a twentieth of the time


class Recording:
    """The state behind `Writer` and the recorders. Several episodes may be open at once."""

    def __init__(
        self, path: Path, overwrite: bool, append: bool, compress: Compress, fps: float | None
    ) -> None:
        self.path = path
        self.closed = False
        self._compress, self._fps = compress, fps
        self._pid = os.getpid()
        self._transaction = transaction = Transaction(path, overwrite, append)
        try:
            transaction.begin()
            self._catalog = read_catalog(transaction)
            self.schema: Schema = transaction.base.schema if transaction.base else {}
            if transaction.base:
                check_compression(transaction.base, self.schema, compress)
            transaction.forget(spools_too=True)
        except BaseException:
            transaction.close(keep_work=transaction.has_work)
            raise
        self._spool = Spool(transaction.scratch)
        self._unstaged: list[Chosen] = []
        self._commit_due = time.monotonic() + COMMIT_SECONDS

    @property
    def num_episodes(self) -> int:
        return len(self._catalog)

    @property
    def is_usable(self) -> bool:
        return not self.closed and os.getpid() == self._pid

    def add(self, draft: Draft | None, block: Mapping[str, Values]) -> Draft:
        self._check_open()
        if draft is None:
            kinds = kinds_of(block)
            if not self.schema:
                compressed_fields(schema_of(block), self._compress)
            elif kinds != self.schema:
                raise ArgumentError(
                    f"{self.path}: the new episode {difference(kinds, self.schema)}, unlike the "
                    "store's other episodes. Give it the same fields, or write another store."
                )
        draft = self._spool.add(draft, block)
        self.schema = draft.schema
        return draft

    def discard(self, draft: Draft) -> None:
        self._spool.discard(draft)
        if not self._catalog and not self._spool.has_open_episodes:
            self.schema = {}

    def end(
        self,
        draft: Draft,
        terminated: bool = False,
        truncated: bool = False,
        final: Mapping[str, Values] | None = None,
        episode_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Finish an episode. False if the store already has it. On error it stays open."""
        self._check_open()
        if episode_id is not None and not isinstance(episode_id, str):
            raise ArgumentTypeError(f"An id must be a string, not {episode_id!r}.")
        text, ending = metadata_text(metadata), ending_of(terminated, truncated)
        settled = self._spool.settle(draft, final)
        content = digest(settled.length, settled.checksums)
        if episode_id is None:
            names = (f"episode_{number}" for number in itertools.count(len(self._catalog)))
            episode_id = next(name for name in names if name not in self._catalog)
        elif self._catalog.get(episode_id) == content:
            self._spool.discard(draft)
            return False
        elif episode_id in self._catalog:
            raise ArgumentError(
                f"{self.path}: already has a different episode {episode_id!r}. Choose another id."
            )
        self._spool.finish(settled, episode_id, ending, text)
        self._catalog[episode_id] = content
        return True

    def commit_if_due(self) -> None:
        if time.monotonic() >= self._commit_due or self._spool.finished_bytes >= COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        self._check_open()
        began, transaction = time.monotonic(), self._transaction
        transaction.commit()  # one that failed halfway is finished before anything is added
        part = self._spool.seal()
        self._unstaged += [Chosen(part, t, list(range(len(t.ids))), t.ids) for t in part.tables]
        if self._unstaged:
            if transaction.manifest is None:
                transaction.manifest = empty_store(self.schema, self._compress, self._fps)
            transaction.add(self._unstaged, {})
            self._unstaged = []
        transaction.commit()
        self._spool.remove_spent_files()
        now = time.monotonic()
        self._commit_due = now + max(COMMIT_SECONDS, _IDLE_PER_COMMIT * (now - began))

    def close(self) -> None:
        """Commit the finished episodes and release the store. A forked child does nothing."""
        if not self.is_usable:
            return
        try:
            self.commit()
        finally:
            self.closed = True
            self._spool.close()
            self._transaction.close(keep_work=False)

    def _check_open(self) -> None:
        if self.closed:
            raise ReplayError(f"{self.path}: the writer is closed. Reopen it with append=True.")
        if os.getpid() != self._pid:
            raise ReplayError(
                f"{self.path}: a writer cannot be used after a fork. Give each process its own "
                "store, and merge them with `replaytool convert`."
            )
