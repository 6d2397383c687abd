"""The table of formats: those that are built in, and those that installed packages add.

A package adds a format through the entry point group "replaytool.formats". `detection` tries the
formats in the order in which `all_formats` returns them.
"""

from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from replaytool.sources.base import Format, Note
from replaytool.sources.formats import (
    aloha,
    d3rlpy,
    d4rl,
    diffusion_policy,
    dopamine,
    dreamer,
    general,
    imitation,
    lerobot,
    libero,
    maniskill,
    minari,
    minerl,
    mlagents,
    mushroom,
    ogbench,
    replay_buffer,
    rlds,
    rllib,
    robomimic,
    stable_baselines,
    store,
    tdmpc2,
    tianshou,
    torchrl,
    vpt,
)

ENTRY_POINTS = "replaytool.formats"

# Each format sees only the files that earlier ones did not claim, so specific formats come first.
FORMATS = {
    format.name: format
    for format in (
        store.FORMAT,
        replay_buffer.FORMAT,
        lerobot.FORMAT,
        rlds.FORMAT,
        diffusion_policy.FORMAT,
        vpt.FORMAT,
        minerl.FORMAT,
        minari.FORMAT,
        aloha.FORMAT,
        maniskill.FORMAT,
        libero.FORMAT,
        robomimic.FORMAT,
        d4rl.FORMAT,
        dreamer.CHUNKS,
        dreamer.EPISODES,
        ogbench.FORMAT,
        stable_baselines.FORMAT,
        imitation.FORMAT,
        general.NPZ_FORMAT,
        mlagents.FORMAT,
        rllib.FORMAT,
        mushroom.FORMAT,
        d3rlpy.FORMAT,
        dopamine.FORMAT,
        tianshou.FORMAT,
        torchrl.FORMAT,
        tdmpc2.FORMAT,
        *general.FORMATS,
    )
}


@cache
def _installed() -> list[EntryPoint]:
    """Return the formats' entry points. They are cached, because the search is slow."""
    return sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name)


def all_formats(given: Format | None = None) -> tuple[dict[str, Format], list[Note]]:
    """Return every format by name, and a warning for each installed one that cannot be loaded.

    The format that the caller passed comes first, then the installed ones, then the built-in ones.
    """
    formats = {given.name: given} if given else {}
    notes = []
    for entry in _installed():
        try:
            if entry.name in FORMATS:
                raise ValueError("a built-in format has that name")
            formats.setdefault(entry.name, replace(entry.load(), name=entry.name))
        except Exception as error:
            text = (
                f"The installed format {entry.name!r} cannot be used "
                f"({entry.value}: {str(error)[:300]}). Fix or uninstall the package that adds it"
            )
            notes.append(Note(text, warning=True, code="unusable-installed-format"))
    for name, format in FORMATS.items():
        # A program may have added a bare `find` function to FORMATS.
        formats.setdefault(name, format if isinstance(format, Format) else Format(name, format))
    return formats, notes
