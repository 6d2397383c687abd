"""Deciding which of the episodes that were read enter the store, and under which ids.

Workers read episodes without knowing what the store holds. The pipeline then passes their results,
in order, through an `EpisodeFilter`. It rejects episodes whose schema (their fields, shapes and
dtypes) differs from the store's, leaves out duplicates, and makes ids unique.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from replaytool.conversion.edits.stream import Edited
from replaytool.conversion.jobs import BadEpisodeError, Outcome
from replaytool.conversion.plan import Plan, PlannedTask
from replaytool.conversion.request import Request
from replaytool.conversion.resume import ResumeState
from replaytool.conversion.schema_merge import SchemaShape
from replaytool.errors import BadReplayError, ReplayError
from replaytool.layout.codecs import LOSSY, LossyCodec, Raw
from replaytool.layout.edits import NO_STEPS, Span
from replaytool.layout.manifest import UNFINISHED
from replaytool.schema import Schema, difference, ways_to_match
from replaytool.sources.base import Note
from replaytool.store.catalog import Catalog, digest
from replaytool.store.spooled import Admitted, EpisodeTable
from replaytool.wording import short_repr

# A job's tasks, and the result of reading them.
FinishedJob = tuple[Sequence[PlannedTask], Outcome]

_PREFIXED_ID = Note.counted(
    "prefixed-ids",
    1,
    "episode had an id that was already taken, so its source's name was put in front",
    "episodes had ids that were already taken, so their source's name was put in front",
)


class EpisodeFilter:
    """Chooses the episodes to store, and counts them and the rejected ones in the run's tally.

    Attributes:
        catalog: The episodes that the store has so far.
        spans: For each source, the steps that the `steps` function kept of each episode, by id.
            The value is None if episodes that share an id were cut differently.
    """

    def __init__(self, plan: Plan, request: Request, start: ResumeState) -> None:
        published = start.base.num_episodes if start.base else 0
        self.catalog = Catalog(start.tables, published)
        self.spans: list[dict[str, Span | None]] = [{} for _ in plan.sources]
        self._plan = plan
        self._request = request
        self._tally = start.tally
        self._merger = start.merger
        self._codecs = start.codecs
        self._unchanged_ids = set(start.unchanged)
        self._first_schemas: dict[SchemaShape, Schema] = {}

    def check_schemas(self, outcome: Outcome) -> None:
        """Raise `SchemaChanged` if a job's episodes could be merged with earlier ones.

        This is checked after every job, because all work before a restart is wasted.
        """
        merger = self._merger
        schemas = [table.schema for table in outcome.spooled.tables]
        if chosen := self.catalog.schema:
            mergeable = [
                schema
                for schema in schemas
                if schema != chosen and merger.shape_of(schema) == merger.shape_of(chosen)
            ]
            merger.reconcile([chosen, *mergeable])
        else:
            firsts = [
                self._first_schemas.setdefault(merger.shape_of(schema), schema)
                for schema in schemas
            ]
            merger.reconcile([*firsts, *schemas])

    def admit(self, batch: Sequence[FinishedJob]) -> list[Admitted]:
        """Return the episodes of one round that have the store's schema and are new to it."""
        tally = self._tally
        if not self.catalog.schema:
            self._choose_schema(batch)
        has_valid_episodes = any(
            table.schema == self.catalog.schema
            for _, outcome in batch
            for table in outcome.spooled.tables
        )
        admitted = []
        for group, outcome in batch:
            for note in outcome.notes:
                tally.notes.add(note)
            for task, reason in outcome.skipped:
                self._record_skipped(task, reason)
            edited = self._edits_by_episode(group, outcome)
            for table in outcome.spooled.tables:
                if table.schema != self.catalog.schema:
                    self._reject_table(group, table, has_valid_episodes)
                elif ids := dict(self._admit_table(group, table, edited)):
                    admitted.append(Admitted(outcome.spooled, table, list(ids), list(ids.values())))
                    tally.count_frames(admitted[-1])
            tally.matched = sorted({*tally.matched, *outcome.matched})
            tally.tasks_done += len(group)
        return admitted

    def _edits_by_episode(
        self, group: Sequence[PlannedTask], outcome: Outcome
    ) -> dict[tuple[int, str], list[Edited]]:
        """Record a job's spans and dropped episodes, and return its other edits by task and id."""
        by_episode = defaultdict(list)
        for task, event in outcome.edited:
            spans = self.spans[group[task].source]
            if event.span and spans.setdefault(event.episode, event.span) != event.span:
                spans[event.episode] = None
            if event.span == NO_STEPS:
                self._tally.count_edits(event.counts)
            else:
                by_episode[task, event.episode].append(event)
        return by_episode

    def _choose_schema(self, batch: Sequence[FinishedJob]) -> None:
        """Give the store the schema that most episodes of the first round have.

        Taking the first episode's schema would let one odd episode get all the others rejected.
        """
        votes: Counter[tuple[Any, ...]] = Counter()
        for _, outcome in batch:
            for table in outcome.spooled.tables:
                votes[tuple(table.schema.items())] += len(table.ids)
        if votes:
            schema = dict(votes.most_common(1)[0][0])
            self.catalog.schema = schema
            self._codecs.check(schema)
            for note in self._codec_notes(schema):
                self._tally.notes.add(note)

    def _codec_notes(self, schema: Schema) -> Iterator[Note]:
        """Yield a note for each way in which the codecs differ from what the user may expect."""
        codecs = self._codecs
        encodings = codecs.encodings(schema)
        for reason in codecs.idle(schema).values():
            yield Note(reason, warning=True, code="unused-codec")
        for name, lossy in codecs.images_left_exact(schema).items():
            yield Note(
                f"{short_repr(name)} looks like depth or a mask, so it was not stored as "
                f"{LOSSY[lossy].label}. If it is a camera image, pass --codec {name}={lossy}",
                code="jpeg-not-applied",
            )
        if any(choice.codec == Raw.name for choice in codecs.choices):
            return
        for name, lossy in self._plan.any_lossy_codecs.items():
            if name in schema and not isinstance(encodings[name].codec, LossyCodec):
                yield Note(
                    f"{short_repr(name)} is {LOSSY[lossy].label} in a source but is stored as "
                    f"{encodings[name].codec}, which is far larger. To keep it compressed, convert "
                    f"into a new store with --codec {lossy}",
                    warning=True,
                    code="jpeg-expanded",
                )

    def _admit_table(
        self,
        group: Sequence[PlannedTask],
        table: EpisodeTable,
        edited: dict[tuple[int, str], list[Edited]],
    ) -> Iterator[tuple[int, str]]:
        """Yield each new episode's number in the table, and the id that it gets in the store."""
        tally = self._tally
        records = table.records
        checksums = table.checksums
        for number in records["order"].argsort().tolist():
            length, ending, _, _, task = records[number].item()
            planned = group[task]
            content = digest(length, ending, checksums[number].tolist())
            stored_id = self._assign_id(planned, table.ids[number], content)
            if stored_id is not None:
                tally.per_source[planned.source] += 1
                tally.num_steps += length
                events = edited.pop((task, table.ids[number]), ())
                for event in events:
                    tally.count_edits(event.counts)
                is_cut_short = any(event.span and event.span[1] for event in events)
                if ending == UNFINISHED and not is_cut_short:
                    tally.unfinished += 1
                yield number, stored_id

    def _reject_table(
        self, group: Sequence[PlannedTask], table: EpisodeTable, has_valid_episodes: bool
    ) -> None:
        """Skip the episodes of a table that has the wrong schema, or raise for the first."""
        records = table.records
        for number in records["order"].argsort().tolist():
            task = int(records["task"][number])
            reason = self._mismatch_reason(group[task], table.ids[number], table.schema)
            if not self._request.skip_bad:
                raise BadEpisodeError(reason) if has_valid_episodes else BadReplayError(reason)
            self._record_skipped(task, reason)

    def _mismatch_reason(self, planned: PlannedTask, episode_id: str, schema: Schema) -> str:
        others = "the store's episodes" if self._merger.is_fixed else "the other episodes"
        expected = self.catalog.schema
        remedies = ["Convert it into a separate store", *ways_to_match(schema, expected)]
        return (
            f"{planned.task.files[0]}: episode {short_repr(episode_id)} differs from {others}: it "
            f"{difference(schema, expected)}. All episodes of a store need the same fields, shapes "
            f"and dtypes. {', or '.join(remedies)}."
        )

    def _assign_id(self, planned: PlannedTask, episode_id: str, content: int) -> str | None:
        """Reserve and return the episode's id in the store, or None if it is a duplicate."""
        path, format, _ = self._plan.sources[planned.source]
        file = planned.task.files[0]
        lookup = self.catalog.look_up(path, file.stem, episode_id, content)
        if not lookup.is_new:
            self._tally.already_present += 1
            self._unchanged_ids.add(episode_id)
            return None
        # If an unchanged episode has this id, then this is another episode that shares the id.
        may_have_changed = not format.is_derived and episode_id not in self._unchanged_ids
        if may_have_changed and self.catalog.has_changed(path, lookup):
            raise ReplayError(
                f"{file}: episode {short_repr(episode_id)} has changed since it was converted, or "
                "was read with other options or an older release at that time",
                remedy="If the file has not changed, append with the options of the earlier "
                "conversion; `replaytool stats` shows any --option that was guessed then. "
                "Otherwise, pass --exclude with this id to keep the stored episode, or replace "
                "--append with --overwrite to rebuild the store from the sources that you give",
            )
        if lookup.id != episode_id:
            self._tally.notes.add(_PREFIXED_ID)
        self.catalog.enter(lookup.id, content)
        return lookup.id

    def _record_skipped(self, task: int, reason: str) -> None:
        """Record something bad that was skipped. `task` is a position in the current job."""
        self._tally.skipped.append(reason)
        self._tally.failed_tasks.append(self._tally.tasks_done + task)
