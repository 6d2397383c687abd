"""`normalize` and `unnormalize`, which scale the arrays of a batch with a store's statistics.

Every method comes down to a centre and a scale for each element. With a list of statistics, as a
mix has, each sample gets the centre and the scale of its own source.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replaytool.arguments import as_array
from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayWarning
from replaytool.fields import Array, Sample, is_under
from replaytool.images import image_axes
from replaytool.reader.alignment import PRESENT, SOURCE_INDEX
from replaytool.reader.goals import STEPS_TO
from replaytool.wording import counted, list_some, short_repr

# The two statistics that each method uses.
_METHODS = {"standard": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}
_MIN_SCALE = 1e-8

StoreStatistics: TypeAlias = Mapping[str, Mapping[str, Any]]


def normalize(
    batch: Mapping[str, Array],
    statistics: StoreStatistics | Sequence[StoreStatistics],
    method: str = "standard",
) -> Sample:
    """Return a batch with its floating-point fields and images centred and scaled.

    Next observations and goals use the statistics of the observation. An element whose spread is
    about 1e-8 or less is only centred, so a value that never varies becomes 0. What a padded mix
    marks as not present stays 0. Nothing is clipped, so `unnormalize` can undo this.

    These are left unchanged: fields without statistics, "discount", flags, and integers other than
    uint8 images, such as discrete actions and the codes of text.

    Args:
        batch: A dict of NumPy arrays, such as a batch of sequences or transitions. It is not
            modified. It may also be a single sample, such as one observation at inference.
        statistics: What `Store.statistics`, `Mixture.statistics` or `load_statistics` returned.
            From a list, each sample gets the statistics that the batch's "source_index" names. To
            recognise a single grey image, they must also include a field that is not an image.
        method: "standard" gives `(values - mean) / std`. "minmax" maps the range from "min" to
            "max" onto -1 to 1, and "quantile" does so for the range from "q01" to "q99".

    Returns:
        A new dict with the same keys, in which the normalised fields are float32.

    Raises:
        ReplayError: If no field of the batch has statistics, if one that has is not a NumPy array
            or does not match their shape, or if a list comes without a valid "source_index".

    Warns:
        ReplayWarning: If an element's statistics are NaN or infinite. It is left unscaled. The code
            is "statistics-not-finite".
    """
    return _rescale(batch, statistics, method, undo=False)


def unnormalize(
    batch: Mapping[str, Array],
    statistics: StoreStatistics | Sequence[StoreStatistics],
    method: str = "standard",
) -> Sample:
    """Return a normalised batch in its original units, such as a policy's actions for a robot.

    Args:
        batch: A dict of NumPy arrays under their fields' names, such as `{"action": predicted}`.
            It is not modified. With a list of statistics it also needs "source_index", which is a
            number for each sample, or one number for all of them.
        statistics: The statistics that `normalize` was given.
        method: The method that `normalize` was given.

    Returns:
        A new dict with the same keys. Floating-point fields that have statistics are scaled back,
        as float32, or as float64 if they were that. An image is not rounded to uint8.

    Raises:
        ReplayError: In the same cases as `normalize`, which also describes the warning.
    """
    return _rescale(batch, statistics, method, undo=True)


def _rescale(
    batch: Mapping[str, Array],
    statistics: StoreStatistics | Sequence[StoreStatistics],
    method: str,
    undo: bool,
) -> Sample:
    """Return what `normalize` does or, with `undo`, what `unnormalize` does."""
    is_list = isinstance(statistics, list | tuple)
    by_source: list[Any] = list(statistics) if is_list else [statistics]
    if not all(isinstance(each, Mapping) for each in (batch, *by_source)):
        function = "unnormalize" if undo else "normalize"
        raise ArgumentTypeError(
            f"{function} needs a dict of arrays, and a dict of statistics or a list of those, but "
            f"was given {type(batch).__name__} and {type(statistics).__name__}",
            remedy=f"Call it like {function}(batch, store.statistics())",
        )
    if not isinstance(method, str) or method not in _METHODS:
        raise ArgumentError(
            f"method={short_repr(method)} is not a way to normalise",
            remedy='Use "standard", "minmax" or "quantile"',
        )
    names = _statistics_names(batch, by_source)
    sources = _source_index(batch, len(by_source)) if is_list else np.zeros((), np.int64)
    result = dict(batch)
    for key, name in names.items():
        # Indexing a batch for one sample turns a field such as the reward into a scalar.
        values = np.asarray(batch[key]) if np.isscalar(batch[key]) else batch[key]
        if not isinstance(values, np.ndarray):
            raise ArgumentTypeError(
                f"The batch's {key!r} is of type {type(values).__name__}, not a NumPy array",
                remedy="Convert it with tensor.numpy(force=True)"
                if undo
                else "Call normalize before you convert the batch to tensors",
            )
        if values.dtype.kind != "f" and (
            undo or not any(_is_uint8_image(values, name, each) for each in by_source)
        ):
            continue
        dtype = np.result_type(values.dtype, np.float32)
        centre, scale = (
            _for_each_sample(table.astype(dtype), sources, values, key)
            for table in _centres_and_scales(by_source, name, method)
        )
        if undo:
            scaled = np.multiply(values, scale, dtype=dtype) + centre
        else:
            scaled = np.subtract(values, centre, dtype=dtype) / scale
            scaled = scaled.astype(np.float32, copy=False)
        result[key] = _without_padding(scaled, batch, key)
    return result


def _statistics_names(
    batch: Mapping[str, Array], by_source: list[StoreStatistics]
) -> dict[str, str]:
    """Return the field whose statistics apply to each key of a batch. Other keys are omitted."""
    known = dict.fromkeys(name for statistics in by_source for name in statistics)
    goals = [key.removeprefix(f"{STEPS_TO}/") for key in batch if is_under(key, STEPS_TO)]
    observation_groups = ("next_observation", *goals)
    names = {}
    for key in batch.keys() - {"discount"}:
        name = key
        for group in observation_groups:
            if is_under(key, group):
                name = "observation" + key.removeprefix(group)
                break
        if name in known:
            names[key] = name
    if not names:
        fields = list_some([short_repr(name) for name in known]) or "nothing"
        keys = list_some([short_repr(key) for key in batch]) or "nothing"
        raise ArgumentError(
            f"No field of the batch has statistics: the batch has {keys}, but the statistics are "
            f"for {fields}",
            remedy="Pass the whole dict that store.statistics() returns, and make sure that it "
            "includes the batch's fields",
        )
    return names


def _source_index(batch: Mapping[str, Array], num_sources: int) -> Array:
    """Return the batch's "source_index", after checking that it indexes a list of statistics."""
    if SOURCE_INDEX not in batch:
        raise ArgumentError(
            f"The statistics are a list, but the batch has no {SOURCE_INDEX!r} to choose from it",
            remedy="Add that key from the mixed batch, or pass the statistics of one source, such "
            "as statistics[0]",
        )
    sources = as_array(SOURCE_INDEX, batch[SOURCE_INDEX])
    if sources.dtype.kind not in "iu" or ((sources < 0) | (sources >= num_sources)).any():
        raise ArgumentError(
            f"The batch's {SOURCE_INDEX!r} must hold integers from 0 to {num_sources - 1}, because "
            f"the statistics are for {counted(num_sources, 'source')}",
            remedy="Pass the statistics of the mix that the batch came from",
        )
    return sources


def _centres_and_scales(
    by_source: list[StoreStatistics], name: str, method: str
) -> tuple[Array, Array]:
    """Return what to subtract from a field and what to divide it by, with a row for each source."""
    keys = _METHODS[method]
    try:
        first, second = (
            np.stack([np.asarray(statistics[name][key], np.float64) for statistics in by_source])
            for key in keys
        )
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(
            f"The statistics of {name!r} must have {keys[0]!r} and {keys[1]!r}, with the same "
            "shape for every source",
            remedy="Pass what store.statistics() returns or, for a mix, mixture.statistics()",
        ) from None
    is_finite = np.isfinite(first) & np.isfinite(second)
    if not is_finite.all():
        count = int((~is_finite).sum())
        text = (
            f"{counted(count, 'element')} of {name!r} {'is' if count == 1 else 'are'} left "
            "unscaled, because the statistics are NaN or infinite there. If the data has finite "
            "values there, compute the statistics again."
        )
        warnings.warn(ReplayWarning(text, code="statistics-not-finite"), stacklevel=4)
        first, second = np.where(is_finite, first, 0), np.where(is_finite, second, 0)
    centres, scales = first, second
    if method != "standard":
        centres, scales = first / 2 + second / 2, second / 2 - first / 2
    return centres, np.where(scales > _MIN_SCALE, scales, 1)


def _for_each_sample(table: Array, sources: Array, values: Array, key: str) -> Array:
    """Return each sample's row of a table of sources, shaped to broadcast against `values`."""
    shape = table.shape[1:]
    sample_shape = values.shape[sources.ndim :]
    if values.shape[: sources.ndim] != sources.shape:
        raise ArgumentError(
            f"The batch's {key!r} has the shape {values.shape}, which does not start with the "
            f"shape {sources.shape} of its {SOURCE_INDEX!r}",
            remedy=f"Give {SOURCE_INDEX!r} one number for each sample",
        )
    if sample_shape[len(sample_shape) - len(shape) :] != shape:
        if sample_shape[-3:-2] != shape:
            raise ArgumentError(
                f"The batch's {key!r} has the shape {values.shape}, which does not match the "
                f"shape {shape} of its statistics",
                remedy="Use statistics in which the field has the same shape, which for a mix are "
                "mixture.statistics(), and do not reshape the batch first",
            )
        shape += (1, 1)  # the image's channels come first
    between = (1,) * (len(sample_shape) - len(shape))
    return np.reshape(table[sources], sources.shape + between + shape)


def _without_padding(values: Array, batch: Mapping[str, Array], key: str) -> Array:
    """Return the values, after setting to 0 those that a padded mix marks as not present."""
    if SOURCE_INDEX not in batch or f"{PRESENT}/{key}" not in batch:
        return values
    present = as_array(f"{PRESENT}/{key}", batch[f"{PRESENT}/{key}"])
    # The samples' axes come first and a vector's axis last, with any axis of time between them.
    lead = np.ndim(batch[SOURCE_INDEX])
    shape = present.shape[:lead] + (1,) * (values.ndim - present.ndim) + present.shape[lead:]
    values = np.asarray(values)  # arithmetic turns an array with no axes into a scalar
    try:
        np.copyto(values, 0, where=np.logical_not(present).reshape(shape))
    except ValueError:
        raise ArgumentError(
            f"The batch's {key!r} has the shape {values.shape}, which does not match the shape "
            f"{present.shape} of '{PRESENT}/{key}'",
            remedy="Take the same samples from every key of the batch, or leave that key out",
        ) from None
    return values


def _is_uint8_image(values: Array, name: str, statistics: StoreStatistics) -> bool:
    """Return whether an array holds one or more uint8 images of the field `name`."""
    if values.dtype != np.uint8 or name not in statistics:
        return False
    shape = _shape_of(statistics[name])
    extra_axes = values.ndim - len(shape)
    if extra_axes != 2:
        return extra_axes > 2
    # The two extra axes are either height and width, or batch and time. The statistics of an image
    # count its pixels, where those of other fields count steps.
    axes = image_axes(values.shape, values.dtype)
    count = statistics[name].get("count")
    if axes is None or not count:
        return False
    num_steps, remainder = divmod(count, values.shape[axes[0]] * values.shape[axes[1]])
    counts = {other.get("count") for other in statistics.values()}
    has_only_images = bool(shape) and all(
        is_under(key, "observation") and _shape_of(other) == shape
        for key, other in statistics.items()
    )
    return not remainder and (num_steps in counts or has_only_images)


def _shape_of(figures: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape of a field's statistics, which may have only the keys of one method."""
    return next((np.shape(figures[key]) for key, _ in _METHODS.values() if key in figures), ())
