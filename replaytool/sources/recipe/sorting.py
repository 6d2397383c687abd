"""Sorting a file's flat arrays into a `Reading`, once their meanings are known.

Each array becomes a field to store, a set of flags or episode metadata, or is left out.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.quoting import map_option, quoted, quoted_list, shortened
from replaytool.sources.decoders.rows import Rows, length_of, lengths_text, pieces, squeezed
from replaytool.sources.decoders.views import (
    gaps_of,
    is_numeric,
    problem_of,
    size_of,
    whole,
    within_rows,
)
from replaytool.sources.errors import MalformedError, set_aside
from replaytool.sources.naming import MAX_METADATA_VALUES, distinct
from replaytool.sources.recipe.fields import default_field
from replaytool.sources.recipe.reading import Outcome, Reading, Use
from replaytool.sources.recipe.roles import (
    FLAGS,
    STEP_ROLES,
    UPRIGHT,
    Meaning,
    Role,
    keys_with_role,
)
from replaytool.wording import counted

_NO_MEANING = Meaning(Role.INFO)


def make_reading(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> Reading:
    """Sort flat arrays into a `Reading` by their meanings."""
    arrays = match_batch_axes(arrays, meanings)
    length = count_steps(arrays, meanings)
    _check_are_distinct(meanings)
    columns: dict[str, Rows] = {}
    next_observations: dict[str, Rows] = {}
    final_observations: dict[str, Rows] = {}
    flags: dict[Role, Array] = {}
    metadata: dict[str, Any] = {}
    uses: dict[str, Use] = {}
    extra_fields: dict[str, str] = {}
    for key, rows in arrays.items():
        role, name, _ = meanings.get(key, _NO_MEANING)
        if role in FLAGS:
            values = load_flags(key, rows, length)
            values = ~values if role in UPRIGHT else values
            if len(values) < length:  # a single value applies to the last step
                values = np.pad(values, (length - 1, 0))
            flags[UPRIGHT.get(role, role)] = values
            uses[key] = Use(Outcome.FLAGS, role=role)
        elif role is Role.NEXT:
            next_observations[name] = rows
            uses[key] = Use(Outcome.FIELD, f"next_{name}")
        elif role is Role.FINAL:
            final_observations[name] = rows
            uses[key] = Use(Outcome.FIELD, f"final_{name}")
        elif role in STEP_ROLES:
            columns[name] = (
                squeezed(rows) if role is Role.REWARD and gaps_of(rows) is None else rows
            )
            uses[key] = Use(Outcome.FIELD, name)
        elif reason := _reason_to_leave_out(rows, length):
            uses[key] = Use(Outcome.LEFT_OUT, reason=reason)
        elif _is_per_step(rows, length):
            extra_fields[key] = name or default_field(key)
        elif (value := _metadata_value(rows)) is not None:
            metadata[key] = value
            uses[key] = Use(Outcome.METADATA)
        else:
            uses[key] = Use(Outcome.LEFT_OUT, reason="Python objects")
    # The leading space keeps the names that are already in use apart from the file's keys.
    fields, notes = distinct({f" {name}": name for name in columns} | extra_fields)
    for key in extra_fields:
        columns[fields[key]] = arrays[key]
        uses[key] = Use(Outcome.FIELD, fields[key], drops_last_row=length_of(arrays[key]) > length)
    return Reading(
        length, columns, next_observations, final_observations, flags, metadata, uses, tuple(notes)
    )


def _check_are_distinct(meanings: Mapping[str, Meaning]) -> None:
    """Raise an error if two arrays would give the same step data, or the same kind of flags."""
    keys: dict[str, str] = {}
    for key, (role, name, _) in meanings.items():
        if role in FLAGS:
            target = UPRIGHT.get(role, role).value
        elif role in STEP_ROLES:
            target = f"next_{name}" if role is Role.NEXT else name
        else:
            continue
        if keys.setdefault(target, key) != key:
            raise MalformedError(
                f"both {quoted(keys[target])} and {quoted(key)} would be read as {quoted(target)}",
                f"Store one of them as an ordinary field, as in {map_option(f'info/{key}', key)}",
            )


def match_batch_axes(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Rows]:
    """Add or remove an axis of size one so that next observations have the observations' shape.

    A loop may save one of the two with the batch axis that it added for the policy.
    """
    row_shapes = {
        meanings[key].field: arrays[key].shape[1:]
        for key in keys_with_role(meanings, Role.OBSERVATION)
    }
    result = dict(arrays)
    for key in keys_with_role(meanings, Role.NEXT):
        expected = row_shapes.get(meanings[key].field)
        if expected is None:
            continue
        actual = arrays[key].shape[1:]
        if actual == (1, *expected):
            result[key] = within_rows(arrays[key], 0)
        elif (1, *actual) == expected:
            result[key] = within_rows(arrays[key], np.newaxis)
    return result


def count_steps(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> int:
    """Return the number of steps, after checking that the step data is readable and consistent."""
    step_data = {key: arrays[key] for key in keys_with_role(meanings, *STEP_ROLES)}
    if all(meanings[key].role == Role.REWARD for key in step_data):
        if not arrays:
            raise MalformedError("the file has no arrays", "Remove it from the source")
        raise MalformedError(
            "none of the file's keys is recognised as observations or actions: "
            f"{quoted_list(arrays, 12)}",
            "Name them with --map observation=NAME --map action=NAME. To see what each array "
            "holds, run `replaytool inspect` on the file",
        )
    for key, rows in step_data.items():
        _check_step_data(key, rows, meanings[key])
    # Observations are checked later, because they may have extra rows.
    per_step = [rows for key, rows in step_data.items() if meanings[key].role != Role.OBSERVATION]
    length = (per_step or list(step_data.values()))[0].shape[0]
    if any(rows.shape[0] != length for rows in per_step):
        raise MalformedError(
            f"the arrays disagree about the number of steps: {lengths_text(step_data)}",
            "Give the actions, rewards and next observations one row for each step, or choose "
            "other arrays with --map. To drop the extra rows at the end, use a recipe with "
            f'"rows": {{"steps": {min(map(length_of, step_data.values()))}}}',
        )
    if not length:
        raise MalformedError(
            f"the file has no steps, because its arrays are empty: {lengths_text(step_data)}",
            "Remove the file from the source, or choose other arrays with --map",
        )
    return length


def _check_step_data(key: str, rows: Rows, meaning: Meaning) -> None:
    """Raise an error if an array cannot be used as observations, actions or rewards."""
    if problem := problem_of(rows):
        cause = f"{quoted(key)} holds {problem}"
        remedy = (
            "Fix it so that every step has a value of the same type and shape, or keep its "
            "values whole by listing it under as_json in a recipe"
        )
    elif not rows.shape:
        cause = f"{quoted(key)} holds a single value"
        # A wrong `--time-axis 1` takes each row for an episode, which leaves it one reward.
        remedy = (
            "If you passed --time-axis 1, check that the arrays are (episode, time, ...). "
            "Otherwise give it one row for each step"
        )
    elif meaning.role == Role.REWARD and rows.dtype.kind in "USO":
        raise MalformedError(
            f"{quoted(key)} holds text, but rewards must be numbers",
            "Replace the text with numbers, or choose another array with --map reward=NAME",
        )
    else:
        return
    if meaning.field == "observation":
        target = "next_observation" if meaning.role == Role.NEXT else "observation"
        raise MalformedError(cause, f"{remedy}, or choose another array with --map {target}=NAME")
    raise set_aside(key, cause, remedy)


def _is_per_step(rows: Rows, length: int) -> bool:
    return length_of(rows) in (length, length + 1) and 0 not in rows.shape


def _reason_to_leave_out(rows: Rows, length: int) -> str | None:
    """Return why an array that has no role can be neither a field nor metadata, if that is so."""
    if problem := problem_of(rows):
        return problem
    if _is_per_step(rows, length):
        has_gaps = gaps_of(rows) is not None and is_numeric(rows)
        return "some steps have no value" if has_gaps else None
    if size_of(rows) > MAX_METADATA_VALUES or rows.dtype.kind not in "biufUSO":
        return "it does not have one row for each step"
    return None


def _metadata_value(rows: Rows) -> Any:
    """Return a small array as Python values, or None if it holds objects other than text."""
    values = whole(rows)
    if values.dtype.hasobject:  # h5py gives text as an array of `bytes` objects
        if all(isinstance(value, bytes) for value in values.flat):
            values = np.char.decode(values.astype(bytes), errors="replace")
        elif not all(isinstance(value, str) for value in values.flat):
            return None
    return values.tolist()


def load_flags(key: str, rows: Rows, length: int) -> Array:
    """Return an array as a vector of bools. It must be one 0 or 1, or one for each step."""
    key = key.strip()
    size = size_of(rows)
    remedy = "Give it one bool for each step"
    if problem := problem_of(rows):
        raise set_aside(key, f"{quoted(key)} holds {problem}", remedy)
    if size != 1 and length_of(rows) != length:
        cause = (
            f"{quoted(key)} has {counted(length_of(rows), 'row')}, but the file has "
            f"{counted(length, 'step')}"
        )
        raise set_aside(key, cause, remedy)
    if size not in (1, length) or not is_numeric(rows):
        cause = (
            f"{quoted(key)} has the dtype {shortened(str(rows.dtype))} and the shape {rows.shape}, "
            "so it is not one flag for each step"
        )
        if size > length and is_numeric(rows):
            remedy += ", or pass --time-axis 0 or 1 if all the arrays have two leading axes"
        raise set_aside(key, cause, remedy)
    blocks = []
    for values in pieces(rows) if rows.shape else [whole(rows)]:
        if values.dtype != bool:
            invalid = values[(values != 0) & (values != 1)]
            if len(invalid):
                value = "NaN" if np.isnan(invalid[0]) else invalid[0]
                cause = f"{quoted(key)} contains {value}, but a flag must be 0 or 1"
                raise set_aside(key, cause, "Fix that value")
        blocks.append(values.reshape(-1) != 0)
    return np.concatenate(blocks)
