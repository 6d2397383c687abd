"""Deciding which of the episodes that were read enter the store, and under which ids."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from replaytool.conversion.jobs import Outcome
from replaytool.conversion.plan import Plan, PlannedTask
from replaytool.conversion.request import Request
from replaytool.conversion.resume import ResumeState
from replaytool.conversion.schema_merge import SchemaShape
from replaytool.errors import BadReplayError, ReplayError
from replaytool.layout.codecs import Raw
from replaytool.layout.manifest import UNFINISHED
from replaytool.schema import Schema, difference
from replaytool.sources.base import Note
from replaytool.store.catalog import Catalog, digest
from replaytool.store.spooled import Admitted, EpisodeTable

Done = tuple[Sequence[PlannedTask], Outcome]


class EpisodeFilter:
    """Applies the catalog's answers and `--skip-bad`, and keeps the tally."""

    def __init__(self, plan: Plan, request: Request, start: ResumeState) -> None:
        published = start.base.num_episodes if start.base else 0
        self.catalog = Catalog(start.tables, published)
        self._plan, self._request = plan, request
        self._tally, self._merger = start.tally, start.merger
        self._codecs = start.codecs
        self._unchanged = set(start.unchanged)
        self._seen: dict[SchemaShape, Schema] = {}

    def survey(self, outcome: Outcome) -> None:
        """Raise `SchemaChanged` as soon as an outcome shows one, since all is then read again."""
        merger, schemas = self._merger, [table.schema for table in outcome.spooled.tables]
        if chosen := self.catalog.schema:
            others = (schema for schema in schemas if schema != chosen)
            alike = [each for each in others if merger.outline(each) == merger.outline(chosen)]
            merger.reconcile([chosen, *alike])
        else:
            firsts = [self._seen.setdefault(merger.outline(each), each) for each in schemas]
            merger.reconcile([*firsts, *schemas])

    def admit(self, batch: Sequence[Done]) -> list[Admitted]:
        """The episodes that fit the store and are new to it."""
        tally = self._tally
        if not self.catalog.schema:
            self._choose_schema(batch)
        admitted = []
        for group, outcome in batch:
            for note in outcome.notes:
                tally.notes.add(note)
            for task, reason in outcome.skipped:
                self._skip(task, reason)
            for table in outcome.spooled.tables:
                if ids := dict(self._admit_table(group, table)):
                    admitted.append(Admitted(outcome.spooled, table, list(ids), list(ids.values())))
                    tally.count_frames(admitted[-1])
            tally.matched = sorted({*tally.matched, *outcome.matched})
            tally.tasks_done += len(group)
        return admitted

    def _choose_schema(self, batch: Sequence[Done]) -> None:
        """Most episodes decide, so that one odd first episode does not condemn the rest."""
        votes: Counter[tuple[Any, ...]] = Counter()
        for table in (table for _, outcome in batch for table in outcome.spooled.tables):
            votes[tuple(table.schema.items())] += len(table.ids)
        if votes:
            self.catalog.schema = schema = dict(votes.most_common(1)[0][0])
            self._codecs.check(schema)
            for note in self._about_codecs(schema):
                self._tally.notes.add(note)

    def _about_codecs(self, schema: Schema) -> Iterator[Note]:
        codecs, encodings = self._codecs, self._codecs.encodings(schema)
        yield from (Note(reason, warning=True) for reason in codecs.idle(schema).values())
        for name in codecs.passed_over(schema):
            yield Note(f"{name!r} stays exact, by its name. For JPEG, pass --codec {name}=jpeg")
        if not any(choice.codec == Raw.name for choice in codecs.choices):
            for name in self._plan.any_jpeg_fields & schema.keys():
                if not (codec := encodings[name].codec).is_lossy:
                    text = f"{name!r} is JPEG in a source, and is stored as {codec}, which is far "
                    yield Note(f"{text}larger. To keep it, pass --codec jpeg", warning=True)

    def _admit_table(
        self, group: Sequence[PlannedTask], table: EpisodeTable
    ) -> Iterator[tuple[int, str]]:
        tally, records, checksums = self._tally, table.records, table.checksums
        fits = table.schema == self.catalog.schema
        for number in records["order"].argsort().tolist():
            length, ending, _, _, task = records[number].item()
            planned, episode_id = group[task], table.ids[number]
            if not fits:
                self._skip(task, self._misfit(planned, episode_id, table.schema))
                continue
            content = digest(length, ending, checksums[number].tolist())
            if (name := self._name(planned, episode_id, content)) is not None:
                tally.per_source[planned.source] += 1
                tally.num_steps += length
                tally.unfinished += ending == UNFINISHED
                yield number, name

    def _misfit(self, planned: PlannedTask, episode_id: str, schema: Schema) -> str:
        mismatch = difference(schema, self.catalog.schema)
        cause = f"{planned.task.files[0]}: episode {episode_id!r} {mismatch}"
        others = "the store's episodes" if self._merger.is_fixed else "the other episodes"
        remedy = "Give it a store of its own, or make them agree with --fields or --resize"
        return f"{cause}, unlike {others}. {remedy}."

    def _name(self, planned: PlannedTask, episode_id: str, content: int) -> str | None:
        """The episode's id in the store, or None if the store has it already."""
        path, format, _ = self._plan.sources[planned.source]
        place = self.catalog.place_from(path, planned.task.files[0].stem, episode_id, content)
        if not place.is_new:
            self._tally.already_present += 1
            self._unchanged.add(episode_id)
            return None
        # An id that an unchanged replay accounts for is merely taken.
        may_have_changed = not format.is_derived and episode_id not in self._unchanged
        if may_have_changed and self.catalog.has_changed(path, place):
            raise ReplayError(
                f"{planned.task.files[0]}: episode {episode_id!r} has changed since it was "
                "converted, or was then read with other options or an older release",
                remedy="If `stats` shows a guessed reading, give it as an --option. Else pass "
                "--overwrite to convert all afresh, or --exclude to keep the old one",
            )
        if place.id != episode_id:
            self._tally.notes.add(
                Note("Ids prefixed with their source's name, as they were taken", 1)
            )
        self.catalog.enter(place.id, content)
        return place.id

    def _skip(self, task: int, reason: str) -> None:
        if not self._request.skip_bad:
            raise BadReplayError(reason)
        self._tally.skipped.append(reason)
        self._tally.failed_tasks.append(self._tally.tasks_done + task)
