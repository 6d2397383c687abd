"""Deciding which of the episodes that were read enter the store, and under which ids."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from replaytool.conversion.jobs import Outcome
from replaytool.conversion.plan import PlannedTask, Source
from replaytool.conversion.report import Tally
from replaytool.errors import BadReplayError, ReplayError
from replaytool.layout import manifest as layout
from replaytool.schema import Schema, difference
from replaytool.sources.base import Note
from replaytool.store.blueprint import Compress
from replaytool.store.catalog import Catalog, digest
from replaytool.store.spooled import Admitted, EpisodeTable
from replaytool.store.transaction import Transaction

Done = tuple[Sequence[PlannedTask], Outcome]


def possible_ids(episode_id: str, source: Source) -> Iterator[str]:
    """An episode's id, then what it is called where other sources have taken that."""
    yield episode_id
    for copy in itertools.count(1):
        yield f"{source.path.stem}{f'~{copy}' * (copy > 1)}/{episode_id}"


def episodes_from(
    accounts: Sequence[dict[str, Any]],
) -> Iterator[tuple[dict[str, Any], dict[str, Any], range]]:
    """Each source of each conversion, with the numbers of the episodes that it gave."""
    for account in accounts:
        first = account["first_episode"]
        for source in account["sources"]:
            yield account, source, range(first, first + source["episodes"])
            first += source["episodes"]


class Admission:
    """Knows the store's fields and every id in it, as staged so far."""

    def __init__(
        self,
        transaction: Transaction,
        sources: Sequence[Source],
        tally: Tally,
        skip_bad: bool,
        compress: Compress,
    ) -> None:
        self.schema: Schema = transaction.manifest.schema if transaction.manifest else {}
        self._transaction, self._sources, self._tally = transaction, sources, tally
        self._skip_bad = skip_bad
        published = transaction.base.num_episodes if transaction.base else 0
        self.catalog = Catalog(
            transaction.tables() if transaction.manifest else None, compress, published
        )

    def admit(self, batch: Sequence[Done]) -> list[Admitted]:
        """The episodes that fit the store and are new to it. The tally is brought up to date."""
        if not self.schema:
            # Most episodes decide, so that one odd first episode does not condemn the rest.
            votes: Counter[tuple[Any, ...]] = Counter()
            for table in (table for _, outcome in batch for table in outcome.part.tables):
                votes[tuple(table.schema.items())] += len(table.ids)
            self.schema = dict(votes.most_common(1)[0][0]) if votes else {}
        chosen = []
        for group, outcome in batch:
            for note in outcome.notes:
                self._tally.notes.add(note)
            for task, reason in outcome.skipped:
                self._skip(task, reason)
            for table in outcome.part.tables:
                if ids := dict(self._admit_table(group, table)):
                    chosen.append(Admitted(outcome.part, table, list(ids), list(ids.values())))
            self._tally.tasks_done += len(group)
        return chosen

    def _admit_table(
        self, group: Sequence[PlannedTask], table: EpisodeTable
    ) -> Iterator[tuple[int, str]]:
        tally, records, checksums = self._tally, table.records, table.checksums
        mismatch = difference(table.schema, self.schema)
        for number in records["order"].argsort().tolist():
            length, ending, _, _, task = records[number].item()
            work, episode_id = group[task], table.ids[number]
            if mismatch:
                others = "the store's episodes" if self._transaction.base else "the other episodes"
                self._skip(
                    task,
                    f"{work.task.files[0]}: episode {episode_id!r} {mismatch}, unlike {others}. "
                    "Give it a store of its own, or make them agree with --fields or --resize.",
                )
            elif name := self._name(
                work, episode_id, digest(length, ending, checksums[number].tolist())
            ):
                tally.per_source[work.source] += 1
                tally.num_steps += length
                tally.unfinished += ending == layout.UNFINISHED
                yield number, name

    def _name(self, work: PlannedTask, episode_id: str, content: int) -> str | None:
        """The episode's id in the store, or None if the store has it already."""
        source = self._sources[work.source]
        place = self.catalog.place_from(source.path, episode_id, content)
        if not place.is_new:
            self._tally.already_present += 1
            return None
        if source.format != "replaytool" and self.catalog.has_changed(source.path, place):
            raise ReplayError(
                f"{work.task.files[0]}: episode {episode_id!r} has changed since it was converted. "
                "Pass --overwrite to convert everything afresh, or --exclude to keep the old one."
            )
        if place.id != episode_id:
            self._tally.notes.add(
                Note("Ids prefixed with their source's name, as they were taken", 1)
            )
        self.catalog.enter(place.id, content)
        return place.id

    def _skip(self, task: int, reason: str) -> None:
        if not self._skip_bad:
            raise BadReplayError(reason)
        self._tally.skipped.append(reason)
        self._tally.failed_tasks.append(self._tally.tasks_done + task)
