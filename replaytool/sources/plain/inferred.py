"""Writing down, as a `Recipe`, the choices that `reader` made for a file.

`inspect` shows the result. A file that cannot be read unaided gets a draft, in which the slots that
nothing settles are open.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from replaytool.fields import is_under
from replaytool.sources.base import Options
from replaytool.sources.plain import names
from replaytool.sources.plain.labels import INVERSE
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.positions import is_position
from replaytool.sources.plain.reader import Stream
from replaytool.sources.plain.reading import Outcome
from replaytool.sources.recipe import BOUNDARY_ROLES, Recipe

_KIND_OF_ROLE = {role: kind for kind, role in BOUNDARY_ROLES.items()}
# The notes that give the evidence for a slot, by their codes.
_SLOT_OF_NOTE = {
    "time-axis": "time_axis",
    "ambiguous-time-axis": "time_axis",
    "list-read-as-episodes": "time_axis",
    "unused-rows": "rows",
    "padding-rows": "rows",
    "ring-buffer-reordered": "rows",
    "possible-ring-buffer": "rows",
    "reordered-rows": "rows",
    "reversed-rows": "rows",
    "autoreset-rows": "autoreset",
    "autoreset-final-observations": "autoreset",
    "observation-after-action": "observation_after_action",
    "no-boundaries": "boundaries",
}


def recipe_for(stream: Stream, options: Options) -> Recipe:
    """Return the recipe that reads a file as this stream of it was read."""
    reading = stream.reading
    # `--map info/x=x` changes no name, but it keeps a column of image paths as text.
    fields = {target: source for target, source in options.map if target == f"info/{source}"}
    roles = dict(reading.index_roles)
    for key, use in reading.uses.items():
        usual = names.info_meanings([key]).get(key, Meaning("info", f"info/{key}")).field
        if use.outcome is Outcome.FLAGS:
            roles[key] = use.target
        elif use.outcome is Outcome.FIELD and use.target != usual:
            fields[use.target] = _source(key, options)
    evidence = {
        _SLOT_OF_NOTE[note.code]: note.sentence()
        for note in reading.notes
        if note.code in _SLOT_OF_NOTE and note.amount != 0
    }
    # A choice that came with a doubt stays open, or the recipe would silence its warning.
    codes = {note.code for note in reading.notes}
    rows = stream.recipe.rows
    if "possible-ring-buffer" in codes:
        rows = rows._replace(position=None)
    elif not rows.position:
        rows = rows._replace(full="")
    has_doubtful_axis = not codes.isdisjoint(("ambiguous-time-axis", "list-read-as-episodes"))
    return replace(
        stream.recipe,
        time_axis=None if has_doubtful_axis else stream.recipe.time_axis,
        rows=rows,
        fields=fields,
        boundaries=_boundaries(roles, options),
        evidence={"fields": _basis(fields, options), **evidence},
    )


def draft_recipe(meanings: Mapping[str, Meaning], options: Options, is_flat: bool) -> Recipe:
    """Return a recipe for a file that could not be read, with only what its names say."""
    fields: dict[str, str | None] = {}
    for key in names.keys_with_role(meanings, *names.STEP_ROLES):
        role, field, _ = meanings[key]
        fields[f"next_{field}" if role == "next" else field] = _source(key, options)
    for group in ("observation", "action"):
        if not any(is_under(target, group) for target in fields):
            fields[group] = None
    flags = {key: meanings[key].role for key in names.keys_with_role(meanings, *names.FLAGS)}
    time_axis = options.time_axis
    return Recipe(
        fields,
        _boundaries({key: role for key, role in flags.items() if meanings[key].is_sure}, options),
        "flat" if time_axis is None and is_flat else time_axis,
    )


def _source(key: str, options: Options) -> str:
    """Return a key without the spaces that `labels` adds to a source with several targets."""
    is_repeated = any(is_under(key.rstrip(" "), source) for _, source in options.map)
    return key.rstrip(" ") if is_repeated else key


def _boundaries(roles: Mapping[str, str], options: Options) -> dict[str, list[str]]:
    """Return a recipe's boundaries, given the role of each array that marks episodes."""
    boundaries = defaultdict(list)
    for key, role in roles.items():
        prefix = INVERSE if role.startswith("not ") else ""
        boundaries[_KIND_OF_ROLE[role.removeprefix("not ")]].append(prefix + _source(key, options))
    return dict(boundaries)


def _basis(fields: Mapping[str, str], options: Options) -> str:
    """Return a sentence that says how the fields were recognised."""
    given = {source for _, source in options.map}
    guessed = [source for source in fields.values() if source not in given]
    if not guessed:
        return "They were given with --map."
    if any(map(is_position, guessed)):
        return "The arrays have no names, so they were matched to a usual order of tuples."
    return "They were recognised by their names."
