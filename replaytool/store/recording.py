"""Writing a store episode by episode, and committing it regularly as it grows.

`Recording` does the work behind `Writer` and the environment recorders. Steps go to a spool (a
temporary file) as they arrive. Every few seconds, the finished episodes are copied into the store
and committed, which makes them durable and visible to new readers.
"""

import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

from replaytool.arguments import as_path
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    InUseError,
    ReplayError,
    ReplayWarning,
)
from replaytool.layout.codecs import LOSSY
from replaytool.layout.descriptions import Description, common_description
from replaytool.layout.manifest import DESCRIPTIONS, ending_of
from replaytool.schema import Schema, Values, difference, kinds_of, schema_of
from replaytool.store.catalog import Catalog, digest, joint_fps
from replaytool.store.codec_selection import CodecArgument, Codecs, Compress
from replaytool.store.new_manifest import empty_store
from replaytool.store.spool import OpenEpisode, Spool, metadata_text
from replaytool.store.spooled import Admitted
from replaytool.store.staging import Staging
from replaytool.store.transaction import Transaction
from replaytool.store.user_metadata import check_names, checked_description
from replaytool.wording import list_some, short_repr

COMMIT_SECONDS = 5.0
COMMIT_BYTES = 512 << 20
_IDLE_PER_COMMIT = 20  # on a slow disk, commits take at most a twentieth of the time
_HOW_TO_PUBLISH = (
    "The new episodes are safe in a hidden folder beside the store. Close every program that is "
    "reading the store (in this one, `del` the store and its arrays), then commit them with "
    "create_store(path, append=True).close()"
)


class Recording:
    """A store that is open for writing, in which several episodes may be in progress at once.

    The arguments are those of `create_store`. Callers hold `exclusive()` around each use, which
    makes a recording safe to share between threads.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        append: bool = False,
        overwrite: bool = False,
        compress: Compress = False,
        fps: float | None = None,
        codec: CodecArgument = None,
        metadata: Mapping[str, Any] | None = None,
        names: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        if fps is not None and not (isinstance(fps, Real) and 0 < fps < math.inf):
            raise ArgumentError(f"fps must be a positive number or None, not {short_repr(fps)}.")
        self.path = as_path(path).resolve()
        self.closed = False
        self._codecs = Codecs.parse(codec, compress)
        self._fps = None if fps is None else float(fps)
        self._description = checked_description(metadata, names)
        self._stored_description = Description()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        transaction = Transaction(self.path, overwrite, append)
        self._transaction = transaction
        try:
            transaction.begin()
            base = transaction.base
            self._catalog = Catalog(transaction.tables() if base else None)
            if base:
                self._codecs = self._codecs.following(base)
                self._fps = self._fps_after_append(base.fps)
                check_names(self._description, base.schema)
                if DESCRIPTIONS in base.arrays:
                    self._merge_description(transaction.tables().description)
            transaction.forget(spools_too=True)
        except BaseException:
            transaction.close(keep_work=transaction.has_work)
            raise
        self._spool = Spool(transaction.scratch, self._codecs)
        self._staging = Staging(transaction)
        self._unstaged: list[Admitted] = []
        self._commit_due = time.monotonic() + COMMIT_SECONDS

    def _fps_after_append(self, stored: float | None) -> float | None:
        """Return the frame rate that the store will have, and warn if it is not the given one.

        If the user gave no rate, the new episodes are assumed to have the store's.
        """
        if self._fps not in (None, stored):
            if stored is None:
                text = (
                    f"{self.path}: the store has no frame rate, and an append cannot give it one, "
                    f"so fps={self._fps} is ignored. Leave out fps, or write to a new store."
                )
            else:
                text = (
                    f"{self.path}: the store has fps={stored} and the new episodes have "
                    f"fps={self._fps}, so it will no longer have a frame rate. To keep both rates, "
                    "write the new episodes to another store."
                )
            warnings.warn(ReplayWarning(text, code="frame-rates-differ"), stacklevel=4)
        return joint_fps([stored, self._fps or stored])

    def _merge_description(self, stored: Description) -> None:
        """Combine the user's metadata and names with the store's, and warn about any conflicts.

        Stored values that the user did not mention are assumed to apply to the new episodes too.
        """
        given = self._description
        new = Description({**stored.metadata, **given.metadata}, given.names)
        self._stored_description = stored
        self._description, dropped = common_description([stored, new])
        if dropped:
            listed = list_some([phrase[:100] for phrase in dropped])
            text = (
                f"{self.path}: the store keeps only the metadata and names that all its episodes "
                f"share, so it will not keep {listed}. Give values that vary as each episode's own "
                "metadata, or write the new episodes to another store."
            )
            warnings.warn(ReplayWarning(text, code="metadata-differs"), stacklevel=4)

    @property
    def schema(self) -> Schema:
        """The dtype and shape of each field. It is empty until a new store gets its first step."""
        return self._catalog.schema

    @property
    def num_episodes(self) -> int:
        return len(self._catalog)

    @property
    def is_forked(self) -> bool:
        """Whether this process is a forked child of the one that opened the store."""
        return os.getpid() != self._pid

    def exclusive(self) -> "threading.RLock":
        """Return the lock to hold while using the recording.

        In a forked child this raises an error, because the child may have inherited a held lock.
        """
        if self.is_forked:
            raise ReplayError(
                f"{self.path}: a writer cannot be used after a fork. Give each process its own "
                "store, and merge them with `replaytool convert`."
            )
        return self._lock

    def add(self, episode: OpenEpisode | None, block: Mapping[str, Values]) -> OpenEpisode:
        """Add a block of steps to an episode, or to a new one if that is None, and return it."""
        self._check_open()
        if episode is None:
            if not self.schema:
                schema = schema_of(block)
                self._codecs.check(schema)
                check_names(self._description, schema)
                idle = self._codecs.idle(schema)
                for name in idle.keys() & LOSSY:
                    text = f"{self.path}: {idle[name]}."
                    warnings.warn(ReplayWarning(text, code="unused-codec"), stacklevel=4)
            elif mismatch := difference(kinds_of(block), self.schema):
                raise ArgumentError(
                    f"{self.path}: the new episode {mismatch}, unlike the store's other episodes. "
                    "Give it the same fields, dtypes and shapes, or write it to another store."
                )
        episode = self._spool.add(episode, block)
        self._catalog.schema = episode.schema
        return episode

    def discard(self, episode: OpenEpisode) -> None:
        """Drop an open episode. If it was the store's only one, the next may have other fields."""
        self._spool.discard(episode)
        if not self._catalog and not self._spool.has_open_episodes:
            self._catalog.schema = {}

    def end(
        self,
        episode: OpenEpisode,
        terminated: bool = False,
        truncated: bool = False,
        final: Mapping[str, Values] | None = None,
        episode_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Finish an episode, and return False if the store already has it.

        `final` is the final observation, as a block of one row. After an error the episode stays
        open.
        """
        self._check_open()
        if episode_id is not None and not isinstance(episode_id, str):
            raise ArgumentTypeError(
                f"An episode's id must be a string, not {short_repr(episode_id)}."
            )
        metadata_json = metadata_text(metadata)
        ending = ending_of(terminated, truncated)
        finalized = self._spool.finalize(episode, final)
        content = digest(finalized.length, ending, finalized.checksums)
        lookup = self._catalog.place_named(episode_id, content)
        if lookup.conflicting_ids:
            raise ArgumentError(
                f"{self.path}: the store already has a different episode with the id "
                f"{short_repr(episode_id)}. Choose another id, or give none to have one generated."
            )
        if lookup.is_new:
            self._spool.finish(finalized, lookup.id, ending, metadata_json)
            self._catalog.enter(lookup.id, content)
        else:
            self._spool.discard(episode)
        return lookup.is_new

    def commit_if_due(self) -> None:
        """Commit if enough time has passed or enough data is waiting. If it is blocked, warn."""
        if time.monotonic() >= self._commit_due or self._spool.finished_bytes >= COMMIT_BYTES:
            try:
                self.commit()
            except InUseError:
                text = (
                    f"{self.path}: the new episodes cannot be committed yet, because Windows "
                    "cannot replace files that a reader has open. They are safe, and recording "
                    "continues. Close the store's readers, and a later commit will add them."
                )
                warnings.warn(ReplayWarning(text, code="commit-postponed"), stacklevel=4)

    def commit(self) -> None:
        """Publish the finished episodes, and schedule the next automatic commit."""
        self._check_open()
        began = time.monotonic()
        with suppress(InUseError):
            # Finish any commit that failed halfway, before more episodes are staged.
            self._transaction.commit_or_postpone()
        self._stage()
        try:
            self._transaction.commit_or_postpone()
        finally:
            now = time.monotonic()
            self._commit_due = now + max(COMMIT_SECONDS, _IDLE_PER_COMMIT * (now - began))

    def _stage(self) -> None:
        """Copy the finished episodes from the spool into staged shard files."""
        transaction = self._transaction
        sealed = self._spool.seal()
        self._unstaged += [
            Admitted(sealed, table, list(range(len(table.ids))), table.ids)
            for table in sealed.tables
        ]
        if self._unstaged:
            if transaction.manifest is None:
                transaction.manifest = empty_store(self.schema, self._codecs, self._fps)
            lines = {}
            if self._description != self._stored_description:
                lines[DESCRIPTIONS] = [self._description.to_json()]
            self._staging.add(self._unstaged, lines)
            self._unstaged = []
            self._stored_description = self._description
            transaction.manifest = replace(transaction.manifest, fps=self._fps)
        self._spool.remove_unneeded_files()

    def close(self) -> None:
        """Commit the finished episodes and release the store. In a forked child, do nothing."""
        if self.is_forked:
            return
        with self._lock:
            if self.closed:
                return
            try:
                self.commit()
            except InUseError as error:
                if self._unstaged:
                    raise
                raise InUseError(error.cause, remedy=_HOW_TO_PUBLISH) from error
            finally:
                self.closed = True
                self._spool.close()
                self._transaction.close(keep_work=False)

    def _check_open(self) -> None:
        if self.closed:
            raise ReplayError(
                f"{self.path}: the writer is closed. To add more episodes, open a new one with "
                "append=True."
            )
