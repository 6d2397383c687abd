"""Deciding which bundles of files hold episodes, and making a conversion task for each.

A training run's folder often has weights, logs and settings in the same file types as its replays.
Unless `--format` says that all the files are replays, each is previewed here, and is converted only
if its arrays look like observations with actions or rewards.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import is_under
from replaytool.sources.base import Found, Note, Options, Task, or_broken
from replaytool.sources.containers import CSV, JSON, NPZ, pictures
from replaytool.sources.containers.quoting import map_option, quoted_list, shortened
from replaytool.sources.decoders.npy import npz_keys
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import is_numeric, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.infer import names
from replaytool.sources.infer.bundles import Bundle, Pictures
from replaytool.sources.infer.reader import FileReader, read_hints
from replaytool.sources.infer.sampling import BundleReader
from replaytool.sources.infer.tuples import is_position
from replaytool.sources.recipe.fields import join_columns, mapped_names
from replaytool.sources.recipe.options import mapping_of
from replaytool.sources.recipe.roles import FLAGS, STEP_ROLES, Meaning, Role, keys_with_role

# The last word of a file name that suggests weights, settings or a log.
_NON_REPLAY_WORD = re.compile(
    r"policy|model|weights|actor|critic|net|params|config|cfg|settings|args|spec|stats|metrics|"
    r"progress|monitor|q?table|qvalues"
)
_STATISTIC_KEY = re.compile(r".*/(mean|std|var|min|max|low|high|shape|q\d\d)")


def holds_steps(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_explicit: bool
) -> bool:
    """Return whether these arrays look like steps.

    If the user has said that they are (`is_explicit`), an observation or an action is enough.
    """
    role_by_key = {
        key: meaning.role
        for key, meaning in meanings.items()
        if arrays[key].shape and not _STATISTIC_KEY.match(key)
    }
    roles = set(role_by_key.values())
    if is_explicit:
        return not roles.isdisjoint((Role.OBSERVATION, Role.ACTION))
    observation_keys = [key for key, role in role_by_key.items() if role == Role.OBSERVATION]
    if not observation_keys:
        return False
    # Any table of numbers has a first and a second column, so that alone shows nothing.
    are_unnamed_columns = all(
        is_position(key) and not arrays[key].shape[1:] for key in observation_keys
    )
    if are_unnamed_columns and Role.NEXT not in roles:
        return False
    has_single_reward = any(
        meaning.role == Role.REWARD and not arrays[key].shape for key, meaning in meanings.items()
    )
    if has_single_reward:
        return Role.ACTION in roles and all(length_of(arrays[key]) > 2 for key in observation_keys)
    has_endings = not roles.isdisjoint((Role.NEXT, *FLAGS))
    return Role.ACTION in roles or (Role.REWARD in roles and has_endings)


def _is_replay(bundle: Bundle, options: Options, is_only_file: bool) -> bool:
    with bundle.open(options, is_preview=True) as contents:
        is_partly_mapped = False
        try:
            reader = FileReader(contents, options)
            if options.recipe:
                is_partly_mapped = _has_mapped_steps(reader.sample.arrays, options)
            arrays, meanings = reader.choices.label(reader.sample)
        except MalformedError:
            # A file with only some of a recipe's arrays gets a task, which reports the others.
            return is_partly_mapped
        if options.recipe:
            return is_partly_mapped and not _is_lookalike(bundle, arrays, meanings)
        is_explicit = bool(options.map)
        if is_only_file and _has_only_actions_and_rewards(arrays, meanings):
            return True
        if not holds_steps(arrays, meanings, is_explicit):
            return False
        return is_explicit or not _is_lookalike(bundle, arrays, meanings)


def _has_only_actions_and_rewards(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> bool:
    """Return whether there are actions and rewards, and nothing that may be an observation."""
    roles = {
        meanings[key].role if key in meanings else Role.INFO
        for key, rows in arrays.items()
        if rows.shape
    }
    return {Role.ACTION, Role.REWARD} <= roles and Role.INFO not in roles


def _has_mapped_steps(arrays: Mapping[str, Rows], options: Options) -> bool:
    """Return whether a file has any of the observations or actions that a recipe names."""
    wanted = mapped_names(mapping_of(options), [Role.OBSERVATION, Role.ACTION])
    joined = join_columns(arrays, wanted)
    keys = [key for key, rows in joined.items() if rows.shape and not _STATISTIC_KEY.match(key)]
    return any(is_under(key, name) for key in keys for name in wanted)


def _is_lookalike(
    bundle: Bundle, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> bool:
    """Return whether arrays that look like steps are more likely weights, settings or a log."""
    roles = {meaning.role for meaning in meanings.values()}
    if Role.OBSERVATION not in roles or Role.NEXT in roles or not roles.isdisjoint(FLAGS):
        return False
    observations = [arrays[key] for key in keys_with_role(meanings, Role.OBSERVATION)]
    step_keys = keys_with_role(meanings, *STEP_ROLES)
    for key in keys_with_role(meanings, Role.IDS):
        if is_numeric(arrays[key]) and arrays[key].shape == observations[0].shape[:1]:
            ids = whole(arrays[key])
            if 2 < len(ids) == len(np.unique(ids)):
                return True  # a log has one row for each episode
    is_numbers = all(is_numeric(arrays[key]) for key in step_keys)
    if {Role.ACTION, Role.REWARD} <= roles and is_numbers and all(map(names.is_exact, step_keys)):
        return False  # the keys say more than the name of a file such as `expert_policy.pt`
    file_name = bundle.stem.rpartition("/")[2]
    words = [word for word in names.words_of(file_name) if not word.isdigit()]
    return bool(words and _NON_REPLAY_WORD.fullmatch(words[-1]))


def tasks_for_replays(bundles: Iterable[Bundle], files: Sequence[File], options: Options) -> Found:
    """Yield a task for each bundle that holds steps, and notes about those that were skipped.

    Once one bundle of a family (`run_1`, `run_2`...) is found to hold steps, all the others get a
    task without being previewed. So a damaged one is reported, and not silently skipped.
    """
    images = Pictures(files)
    candidates = _attach_series(list(bundles), images)
    replay_families = set()
    failures: dict[int, BadReplayError] = {}
    for number, bundle in enumerate(candidates):
        try:
            if bundle.family not in replay_families and _is_replay(
                bundle, options, len(files) == 1
            ):
                replay_families.add(bundle.family)
        except BadReplayError as error:
            failures[number] = error
    if not replay_families:
        return
    skipped = []
    for number, bundle in enumerate(candidates):
        is_text = bundle.container in (CSV, JSON)
        if bundle.family in replay_families:
            yield from _task_for(bundle, images, options)
        elif number in failures and is_text:
            text = (
                f"Skipped {shortened(failures[number].cause, 500)}. If that file holds episodes, "
                "fix it and convert again. Otherwise there is nothing to do"
            )
            yield Note(text, warning=True, code="unreadable-text-file")
        elif number in failures:
            yield Task.broken(bundle.files, failures[number])
        elif is_text:
            skipped.append(bundle.file.name)
    if skipped:
        listed = quoted_list(skipped, 4)
        yield Note.counted(
            "files-without-steps",
            len(skipped),
            f"file was skipped because it does not seem to hold steps: {listed}",
            f"files were skipped because they do not seem to hold steps: {listed}",
        )


def tasks_for_all(bundles: Iterable[Bundle], files: Sequence[File], options: Options) -> Found:
    """Yield a task for each of these bundles, which are already known to hold steps."""
    images = Pictures(files)
    for bundle in _attach_series(list(bundles), images):
        is_npz_with_observations = bundle.container is NPZ and any(
            names.role_of(key) in (Role.OBSERVATION, Role.VIEW) for key in npz_keys(bundle.file)
        )
        is_mapped = options.map or mapped_names(mapping_of(options)) & bundle.series.keys()
        if is_npz_with_observations and bundle.series and not is_mapped:
            option = map_option("observation/image", next(iter(bundle.series)))
            text = (
                "The numbered images beside an npz file were left out, because the file has "
                f"observations of its own. To add them, pass {option}"
            )
            yield Note(text, warning=True, code="npz-images-left-out")
            bundle = replace(bundle, series={})
        yield from _task_for(bundle, images, options)


def _attach_series(bundles: list[Bundle], images: Pictures) -> list[Bundle]:
    per_folder = Counter(bundle.file.folder for bundle in bundles)
    return [
        images.attach_series(bundle, is_alone=per_folder[bundle.file.folder] == 1)
        for bundle in bundles
    ]


def _task_for(bundle: Bundle, images: Pictures, options: Options) -> Found:
    """Yield the bundle's task, which is a failing one if the images it refers to are missing."""

    def make_task() -> Found:
        resolved = with_named_images(bundle, images, options)
        read_bundle = BundleReader(resolved, options)
        yield Task(bundle.file.name, resolved.files, read_bundle, is_mapped=True)

    return or_broken(make_task(), bundle.files)


def with_named_images(bundle: Bundle, images: Pictures, options: Options) -> Bundle:
    """Return the bundle with the image files that its columns of paths refer to, if it has any.

    These replace any numbered series. A column that `--map` puts under `info` stays text.
    """
    if not images.files:
        return bundle
    kept_as_text = mapped_names(mapping_of(options), [Role.INFO])
    with bundle.open(options, is_preview=True) as contents:
        keys = [
            key
            for key, rows in contents.items()
            if key not in kept_as_text and pictures.holds_paths(rows)
        ]
    if bundle.container is NPZ:
        keys = list(filter(read_hints(options).is_needed, keys))
    if not keys:
        return bundle
    with replace(bundle, series={}).open(options, checks_paths=False) as contents:
        named = {
            key: pictures.resolve_paths(key, contents[key], bundle.file.folder, images.by_location)
            for key in keys
        }
    return replace(bundle, named=named, series={})
