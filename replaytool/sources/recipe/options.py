"""Combining a recipe with the command-line options, which override its slots."""

import json
from dataclasses import replace
from functools import lru_cache

from replaytool.errors import ArgumentError
from replaytool.fields import is_under
from replaytool.sources.base import Options
from replaytool.sources.recipe.fields import INVERSE, Pairs, pairs_of
from replaytool.sources.recipe.schema import Recipe
from replaytool.wording import list_some

# The values of `--option`, and the other command-line options, that set a slot.
OPTIONS: dict[str, tuple[str, ...]] = {"filler": ("drop", "keep"), "breaks": ("split", "ignore")}
FLAGS = ("split_on", "max_episode_steps", "time_axis", "observation_after_action", "recipe")


@lru_cache(maxsize=8)
def recipe_of(options: Options) -> Recipe:
    """Return the user's recipe, or else the default one, with the slots that other options set."""
    recipe = Recipe.from_json(json.loads(options.recipe)) if options.recipe else Recipe()
    if options.switch("filler") == "keep":
        recipe = replace(recipe, autoreset="none", rows=recipe.rows._replace(padding="keep"))
    return replace(
        recipe,
        time_axis=recipe.time_axis if options.time_axis is None else options.time_axis,
        observation_after_action=options.observation_after_action
        or recipe.observation_after_action,
        breaks=options.switch("breaks") or recipe.breaks,
        split_on=recipe.split_on if options.split_on == "auto" else options.split_on,
        max_episode_steps=options.max_episode_steps or recipe.max_episode_steps,
    )


def mapping_of(options: Options) -> Pairs:
    """Return the (target, source) pairs of `--map`, and those of the recipe that it leaves."""
    if not options.recipe:
        return options.map
    kept = [
        (target, source)
        for target, source in pairs_of(recipe_of(options))
        if not any(
            is_under(target, new_target)
            or is_under(source.lstrip(INVERSE), new_source.lstrip(INVERSE))
            for new_target, new_source in options.map
        )
    ]
    return (*kept, *options.map)


def check_is_complete(options: Options) -> None:
    """Raise an error that names the recipe's open slots, unless other options fill them."""
    recipe = recipe_of(options)
    open_slots = [
        f"{slot}.{target}"
        for slot, sources in (("fields", recipe.fields), ("boundaries", recipe.boundaries))
        for target, source in sources.items()
        if source is None and not any(is_under(given, target) for given, _ in options.map)
    ]
    open_slots += [name for name, value in vars(recipe).items() if value is None]
    open_slots += [f"rows.{name}" for name, rule in recipe.rows._asdict().items() if rule is None]
    if open_slots:
        raise ArgumentError(
            f"The recipe has null for {list_some(open_slots)}, which the files do not settle",
            remedy="Replace each null with a value, or remove it if it does not apply. "
            "`replaytool inspect` lists their arrays",
        )
