"""Reading one of a user's own files, with the user's recipe or with an inferred one."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache

from replaytool.fields import is_under
from replaytool.sources.base import End, Event, Note, Options
from replaytool.sources.containers.base import ReadHints
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.infer import names, review
from replaytool.sources.infer.choices import Inference
from replaytool.sources.infer.groups import Parts
from replaytool.sources.recipe.apply import Reader, Stream
from replaytool.sources.recipe.choices import Choices, Part
from replaytool.sources.recipe.fields import Pairs, mapped_names
from replaytool.sources.recipe.options import mapping_of, recipe_of
from replaytool.sources.recipe.roles import STEP_ROLES, Role
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import has_breaks, numbered

_PARTS_SAMPLED = 16
# These notes describe a file, but are made for each part or environment, so repeats are dropped.
_ONCE_PER_FILE = frozenset(
    {
        "ambiguous-observation",
        "episodes-without-reset",
        "map-source-missing",
        "no-actions",
        "no-boundaries",
        "no-observations",
        "one-step-episodes",
        "possible-autoreset",
        "possible-late-flags",
        "possible-late-observations",
        "small-breaks",
        "possible-single-step-files",
        "reordered-rows",
        "reversed-rows",
        "ring-buffer-reordered",
    }
)


def read_hints(options: Options, is_preview: bool = False) -> ReadHints:
    """Return the hints that tell a container which arrays matter, by name or through `--map`."""
    hints = _hints_for(tuple(mapping_of(options)))
    return hints._replace(json_names=tuple(recipe_of(options).as_json), is_preview=is_preview)


@lru_cache(maxsize=8)
def _hints_for(pairs: Pairs) -> ReadHints:
    """Return hints that are equal for equal pairs, so that a container can reuse its work."""
    mapped = mapped_names(pairs)
    mapped_to_steps = mapped_names(pairs, STEP_ROLES)
    mapped_to_actions = mapped_names(pairs, [Role.ACTION])
    mapped_to_info = mapped_names(pairs, [Role.INFO])

    def is_step_data(key: str) -> bool:
        is_mapped = any(is_under(key, name) and not name.isdigit() for name in mapped_to_steps)
        return is_mapped or (names.is_step_data(key) and key not in mapped_to_info)

    def is_needed(key: str) -> bool:
        return names.is_needed(key) or any(is_under(name, key) for name in mapped)

    def is_action(key: str) -> bool:
        if any(name.startswith(f"{key}/") for name in mapped):
            return False  # the user has chosen among its members
        return key in mapped_to_actions or (names.role_of(key) == Role.ACTION and key not in mapped)

    return ReadHints(is_step_data, is_needed, is_action)


def layout_of(part: Part) -> str:
    """Return a short hash of the names of a part's arrays, and of how many axes each has.

    Files with the same layout share an inferred recipe. Stores record these hashes.
    """
    arrays = sorted((key, len(rows.shape)) for key, rows in part.arrays.items())
    return hashlib.blake2b(ascii((arrays, part.is_list_item)).encode(), digest_size=8).hexdigest()


class FileReader(Reader):
    """A reader that finds a file's parts, names its episodes, and warns of what it lacks.

    Args:
        arrays: The file's arrays.
        options: The conversion's options, which may include the user's recipe.
        is_lenient: As for `Inference`.
        recipes: The recipes that were inferred for the source, by `layout_of`.
    """

    def __init__(
        self,
        arrays: Mapping[str, Rows],
        options: Options,
        is_lenient: bool = False,
        recipes: Mapping[str, Recipe] | None = None,
    ) -> None:
        parts = Parts(arrays, read_hints(options).is_step_data)
        first_parts = list(itertools.islice(parts, _PARTS_SAMPLED))
        # The longest part gives the most evidence about what its arrays are.
        sample = max(
            first_parts, key=lambda part: max(map(length_of, part.arrays.values()), default=0)
        )
        if options.recipe:
            choices = Choices(recipe_of(options), mapping_of(options))
        else:
            shared = recipes.get(layout_of(sample)) if recipes else None
            choices = Inference(options, is_lenient, shared)
        super().__init__(
            first_parts if len(first_parts) < _PARTS_SAMPLED else parts, sample, choices
        )
        self._has_one_part = len(first_parts) == 1

    def events(self, stem: str, is_numbered: bool = False) -> Iterator[Event]:
        """Yield the notes and the episodes of the whole file.

        An episode's id is `<stem>/<group>/episode_<number>`. The group is left out if there is
        none. So is the number if it is the only episode there, unless `is_numbered` is set.
        """
        ids_by_label: dict[str, Iterator[str]] = {}
        reported_keys = None
        reported_codes: set[str | None] = set()
        for stream, following in itertools.pairwise(itertools.chain(self.streams(), [None])):
            assert stream is not None
            label, reading, boundaries = stream
            prefix = f"{stem}/{label}" if label else stem
            is_alone = label not in ids_by_label and (following is None or following.label != label)
            ids = ids_by_label.setdefault(label, numbered(prefix))
            if is_alone and not is_numbered and _is_one_episode(stream):
                ids = itertools.chain([prefix], ids)
            notes = [
                *reading.notes,
                *self._missing_boundaries(stream),
                *review.possible_time_limit(stream),
                *review.small_breaks(stream.table()),
            ]
            if reported_keys != reading.uses.keys():
                reported_keys = reading.uses.keys()
                notes = [reading.note(), *notes, *review.missing_fields(reading)]
                if isinstance(self.choices, Inference):
                    notes += review.unused_next_observations(reading)
            for note in notes:
                if note.code not in _ONCE_PER_FILE or note.code not in reported_codes:
                    reported_codes.add(note.code)
                    yield note
            num_episodes = 0
            for event in stream.events(ids):
                num_episodes += isinstance(event, End)
                yield event
            yield from review.shuffled_steps(reading, num_episodes, int(boundaries.last.sum()))

    def _missing_boundaries(self, stream: Stream) -> Iterator[Note]:
        is_unsplit = self._has_one_part and self.axis != 1 and not stream.boundaries.last.any()
        if is_unsplit and self.choices.recipe.split_on != "none":
            yield from review.missing_boundaries(stream, self.axis == 0)


def _is_one_episode(stream: Stream) -> bool:
    """Return whether a stream is a single episode.

    This may read all the observations, because only they show a boundary that no flag marks.
    """
    _, reading, boundaries = stream
    if boundaries.last[:-1].any():
        return False
    if reading.has_final_row is not None and reading.has_final_row[:-1].any():
        return False
    return not has_breaks(stream.table())
