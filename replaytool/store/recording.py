"""A store that is written episode by episode, and committed as it grows."""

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
from replaytool.errors import ArgumentError, ArgumentTypeError, InUseError, ReplayError
from replaytool.layout.codecs import Jpeg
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
from replaytool.wording import list_some

COMMIT_SECONDS = 5.0
COMMIT_BYTES = 512 << 20
_IDLE_PER_COMMIT = 20  # on a slow disk, commits take at most a twentieth of the time
_HOW_TO_PUBLISH = (
    "The new episodes are safe beside the store. Once nothing reads it, commit them with "
    "create_store(path, append=True).close()"
)


class Recording:
    """The state behind `Writer` and the recorders. Several episodes may be open at once.

    Callers hold `exclusive()` around each use, which makes it safe to share between threads.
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
            raise ArgumentError(f"fps must be a positive number or None, not {fps!r}.")
        self.path = as_path(path).resolve()
        self.closed = False
        self._codecs, self._fps = Codecs.parse(codec, compress), None if fps is None else float(fps)
        self._description, self._stored_description = (
            checked_description(metadata, names),
            Description(),
        )
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._transaction = transaction = Transaction(self.path, overwrite, append)
        try:
            transaction.begin()
            base = transaction.base
            self._catalog = Catalog(transaction.tables() if base else None)
            if base:
                self._codecs = self._codecs.following(base)
                self._fps = self._fps_beside(base.fps)
                check_names(self._description, base.schema)
                if DESCRIPTIONS in base.arrays:
                    self._carry_on_from(transaction.tables().description)
            transaction.forget(spools_too=True)
        except BaseException:
            transaction.close(keep_work=transaction.has_work)
            raise
        self._spool, self._staging = Spool(transaction.scratch, self._codecs), Staging(transaction)
        self._unstaged: list[Admitted] = []
        self._commit_due = time.monotonic() + COMMIT_SECONDS

    def _fps_beside(self, stored: float | None) -> float | None:
        """A writer that states no rate is taken to carry on at the store's."""
        if self._fps not in (None, stored):
            warnings.warn(
                f"{self.path}: has fps={stored}, so with episodes at fps={self._fps} it will "
                "state no frame rate.",
                stacklevel=4,
            )
        return joint_fps([stored, self._fps or stored])

    def _carry_on_from(self, stored: Description) -> None:
        """What the writer does not state is taken to hold for its episodes too."""
        given = self._description
        own = Description({**stored.metadata, **given.metadata}, given.names)
        self._stored_description, (self._description, lost) = (
            stored,
            common_description([stored, own]),
        )
        if lost:
            text = (
                f"{self.path}: will not state what differs between its episodes: {list_some(lost)}."
            )
            warnings.warn(text, stacklevel=4)

    @property
    def schema(self) -> Schema:
        return self._catalog.schema

    @property
    def num_episodes(self) -> int:
        return len(self._catalog)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def exclusive(self) -> "threading.RLock":
        """The lock. A forked child is refused it, since it may have inherited it held."""
        if self.is_forked:
            raise ReplayError(
                f"{self.path}: a writer cannot be used after a fork. Give each process its own "
                "store, and merge them with `replaytool convert`."
            )
        return self._lock

    def add(self, episode: OpenEpisode | None, block: Mapping[str, Values]) -> OpenEpisode:
        self._check_open()
        if episode is None:
            if not self.schema:
                self._codecs.check(schema := schema_of(block))
                check_names(self._description, schema)
                if reason := self._codecs.idle(schema).get(Jpeg.name):
                    warnings.warn(f"{self.path}: {reason}.", stacklevel=4)
            elif mismatch := difference(kinds_of(block), self.schema):
                raise ArgumentError(
                    f"{self.path}: the new episode {mismatch}, unlike the store's other episodes. "
                    "Give it the same fields, or write another store."
                )
        episode = self._spool.add(episode, block)
        self._catalog.schema = episode.schema
        return episode

    def discard(self, episode: OpenEpisode) -> None:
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
        """Finish an episode. False if the store already has it. On error it stays open."""
        self._check_open()
        if episode_id is not None and not isinstance(episode_id, str):
            raise ArgumentTypeError(f"An id must be a string, not {episode_id!r}.")
        text, ending = metadata_text(metadata), ending_of(terminated, truncated)
        settled = self._spool.finalize(episode, final)
        content = digest(settled.length, ending, settled.checksums)
        place = self._catalog.place_named(episode_id, content)
        if place.rivals:
            raise ArgumentError(
                f"{self.path}: already has a different episode {episode_id!r}. Choose another id."
            )
        if place.is_new:
            self._spool.finish(settled, place.id, ending, text)
            self._catalog.enter(place.id, content)
        else:
            self._spool.discard(episode)
        return place.is_new

    def commit_if_due(self) -> None:
        if time.monotonic() >= self._commit_due or self._spool.finished_bytes >= COMMIT_BYTES:
            try:
                self.commit()
            except InUseError:
                text = f"{self.path}: is being read, so on Windows its new episodes have to wait."
                warnings.warn(text, stacklevel=4)

    def commit(self) -> None:
        self._check_open()
        began = time.monotonic()
        with suppress(InUseError):
            # One that failed halfway is finished before more is added.
            self._transaction.commit_or_postpone()
        self._stage()
        try:
            self._transaction.commit_or_postpone()
        finally:
            now = time.monotonic()
            self._commit_due = now + max(COMMIT_SECONDS, _IDLE_PER_COMMIT * (now - began))

    def _stage(self) -> None:
        transaction, sealed = self._transaction, self._spool.seal()
        self._unstaged += [
            Admitted(sealed, t, list(range(len(t.ids))), t.ids) for t in sealed.tables
        ]
        if self._unstaged:
            if transaction.manifest is None:
                transaction.manifest = empty_store(self.schema, self._codecs, self._fps)
            is_new = self._description != self._stored_description
            self._staging.add(
                self._unstaged, {DESCRIPTIONS: [self._description.to_json()] * is_new}
            )
            self._unstaged, self._stored_description = [], self._description
            transaction.manifest = replace(transaction.manifest, fps=self._fps)
        self._spool.remove_spent_files()

    def close(self) -> None:
        """Commit the finished episodes and release the store. A forked child does nothing."""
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
            raise ReplayError(f"{self.path}: the writer is closed. Reopen it with append=True.")
