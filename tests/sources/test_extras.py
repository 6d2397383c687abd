"""With the core install, each format either converts or names the extra that it needs."""

import re
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import tomli
from builders import BUILDERS
from helpers import ROOT, cli, pictures, python

from replaytool import create_store
from replaytool.sources.formats.mlagents import messages

PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
MODULES = {"pillow": "PIL", "protobuf": "google.protobuf", "stable-baselines3": "stable_baselines3"}
EXTRAS = {
    extra: {MODULES.get(name, name) for name in (each.split(">=")[0] for each in requirements)}
    for extra, requirements in PROJECT["optional-dependencies"].items()
    if extra not in ("all", "test", "lint", "docs", "benchmark")
}


@contextmanager
def only_installed(extras):
    """Make imports fail as they would if only these extras were installed."""
    absent = set().union(*EXTRAS.values()) - set().union(*map(EXTRAS.get, extras))
    loaded = [name for name in sys.modules if name.startswith(tuple(f"{m}." for m in absent))]
    messages.message_class.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        for name in (*absent, *loaded):
            patch.setitem(sys.modules, name, None)
        yield


def extras_named(*command):
    """Return the extras that a command asks for, pretending to install each until it works."""
    named = []
    while True:
        with only_installed([extra for each in named for extra in each.split(",")]):
            result = cli(*command)
        if result.exit_code == 0:
            return named
        asked = re.findall(r"replaytool\[([\w,]+)\]", result.stderr)
        assert asked and asked[0] not in named, result.stderr
        named.append(asked[0])


@pytest.mark.slow
@pytest.mark.parametrize(("format", "variant"), BUILDERS)
def test_one_extra_is_enough_for_a_format(tmp_path, out, format, variant):
    (folder := tmp_path / "source").mkdir()
    BUILDERS[format, variant](folder)
    assert len(extras_named("convert", folder, out)) <= 1


def test_other_commands_name_their_extras(tmp_path, out):
    with create_store(out) as writer:
        steps = {"observation": pictures(4), "action": np.float32([[0], [1], [2]])}
        writer.add_episode(steps | {"reward": np.ones(3)}, terminated=True)
    assert extras_named("stats", out) == []
    assert extras_named("show", out, "-o", tmp_path / "sheet.png") == ["show"]
    for format, name in {"rllib": "episodes", "mlagents": "a.demo"}.items():
        assert extras_named("export", out, tmp_path / name, "--format", format) == [format]
    assert extras_named("convert", tmp_path / "a.demo", tmp_path / "b.zarr") == ["mlagents"]


def test_a_compat_module_names_its_extra():
    code = """
        import importlib, sys
        sys.modules.update(gymnasium=None, stable_baselines3=None)
        for name in ("gymnasium", "sb3"):
            try:
                importlib.import_module(f"replaytool.compat.{name}")
            except ImportError as error:
                print(error)
    """
    assert re.findall(r"replaytool\[(\w+)\]", python(code)) == ["gymnasium", "sb3"]
