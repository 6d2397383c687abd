"""Small inputs that the tests build for themselves, and ways to compare stores."""

import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from replaytool import Message, Store, create_store, open_store
from replaytool.cli import main
from replaytool.show.clip import write_clip
from replaytool.versions import has_zarr_3, to_array

ROOT = Path(__file__).parents[1]
WINDOWS = sys.platform == "win32"
WORDS = ["left", "right", "a much longer word", "é"]


def posix_only(reason):
    return pytest.mark.skipif(WINDOWS, reason=f"{reason}, which Windows does not")


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_zarr_3 = pytest.mark.skipif(not has_zarr_3(), reason="zarr-python 2 cannot open a store")
windows_only = pytest.mark.skipif(not WINDOWS, reason="only Windows behaves so")


def tries(count):
    """How often to try a property that writes stores. Under Wine, files are ten times slower."""
    return count // 5 if WINDOWS else count


def mostly_slow(cases, quick_every):
    """Parameters for a long sweep, of which the quick tests take a sample."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=pytest.mark.slow if number % quick_every else ())
        for number, row in enumerate(rows)
    ]


def episode(number, length, final=True):
    """Steps whose values reveal their episode and position. A frame has 1 KiB."""
    marks = 1000 * number + np.arange(length + final, dtype=np.int64)
    frames = (marks[:, None] * 7 + np.arange(1024)) % 251
    return {
        "observation/frame": frames.astype(np.uint8).reshape(-1, 32, 32),
        "observation/mark": marks,
        "action": np.array(WORDS)[marks[:length] % 4],
        "reward": (marks[:length] / 4).astype(np.float32),
    }


def pictures(count, height=24, width=40, first=0):
    """Smooth colour frames that drift slowly, as a camera's do."""
    t, y, x, c = np.ogrid[first : first + count, :height, :width, :3]
    return (128 + 90 * np.sin((x + t / 2) / 9 + c) * np.cos(y / 7 + c)).astype(np.uint8)


def write_store(path, lengths, first=0, **options):
    with create_store(path, **options) as writer:
        for number, length in enumerate(lengths, first):
            writer.add_episode(
                episode(number, length), id=f"run/{number}", terminated=number % 2 == 0
            )
    return open_store(path)


def write_npz(folder, lengths, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, length in enumerate(lengths, first):
        np.savez(folder / f"ep{number}.npz", **episode(number, length))
    return folder


def write_stream(folder, length=20, lead_in=3, arrays=None, **metadata):
    """A MineRL stream whose frame n is flat grey 5n, so that a shift shows."""
    folder.mkdir(parents=True)
    count = lead_in + length + 1
    write_clip(
        folder / "recording.mp4",
        [np.full((64, 64, 3), 5 * n % 256, np.uint8) for n in range(count)],
        20,
    )
    plain = {"reward": np.arange(length, dtype=np.float32), "action$forward": np.arange(length) % 2}
    np.savez_compressed(folder / "rendered.npz", **plain | (arrays or {}))
    stated = {"success": "False", "duration_steps": length, "true_video_frame_count": count}
    (folder / "metadata.json").write_text(json.dumps(stated | metadata))
    return folder


def values(store, name):
    """A field over all episodes, with text as its words."""
    rows = np.concatenate([episode[name] for episode in store.episodes])
    field = store.fields.get(name.removeprefix("next_"))
    return np.array(field.categories)[rows] if field and field.categories else rows


def assert_identical(found, expected, err_msg=""):
    """Compare values, shapes and dtypes. NumPy 1.23 has no `strict=True` for that."""
    found, expected = np.asarray(found), to_array(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), err_msg
    np.testing.assert_array_equal(found, expected, err_msg)


def total(store, parent):
    names = [name for name in store.fields if name == parent or name.startswith(f"{parent}/")]
    return sum(values(store, name).sum(dtype=np.float64) for name in names)


def lengths(store):
    return [len(episode) for episode in store.episodes]


def contents(store, ids=True):
    """Everything a store holds, in a form that compares with ==."""
    store = store if isinstance(store, Store) else open_store(store)

    def frozen(name, rows):
        categories = store.fields[name].categories
        if categories:
            return np.array(categories)[rows].tolist()
        return rows.dtype.name, rows.shape, hashlib.sha256(rows.tobytes()).hexdigest()

    return [
        (
            episode.id if ids else None,
            episode.terminated,
            episode.truncated,
            {name: frozen(name, episode[name]) for name in store.fields},
            {name: frozen(name, row) for name, row in (episode.final_observation or {}).items()},
        )
        for episode in store.episodes
    ]


def files_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def messages(result):
    """Return the messages of a store's history, or of a result such as a `Report`."""
    if isinstance(result, Store):
        return [Message(**each) for entry in result.conversions for each in entry["messages"]]
    return list(result.messages)


def codes(result):
    """Return each message's code, with its total count, or None if it counts nothing."""
    totals = {}
    for each in messages(result):
        earlier = totals.get(each.code) or 0
        totals[each.code] = None if each.count is None else earlier + each.count
    return totals


def message(result, code):
    """Return the text of the messages that have this code, of which there must be some."""
    texts = [each.text for each in messages(result) if each.code == code]
    assert texts, f"no message has the code {code!r}: {list(codes(result))}"
    return "\n".join(texts)


def cli(*arguments):
    """Run a command. The result's `output` has both its `stdout` and its `stderr`."""
    mixes_by_default = "mix_stderr" in inspect.signature(CliRunner).parameters  # click 8.1
    runner = CliRunner(mix_stderr=False) if mixes_by_default else CliRunner()
    result = runner.invoke(main, list(map(str, arguments)), catch_exceptions=False)
    output = result.stdout + result.stderr if mixes_by_default else result.output
    return SimpleNamespace(
        exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr, output=output
    )


def zarr_group(path, zarr_format):
    """Create a group with the installed zarr-python, or skip if it cannot write that format."""
    import zarr

    if has_zarr_3():
        return zarr.open_group(path, mode="w", zarr_format=zarr_format)
    if zarr_format == 3:
        pytest.skip("only zarr-python 3 writes Zarr's format 3")
    return zarr.open_group(str(path), mode="w")


def add_zarr_array(group, name, data, write_empty_chunks=False, **options):
    """Add an array to a `zarr_group`. Version 2 compresses with Blosc, whatever is asked."""
    if has_zarr_3():
        config = {"write_empty_chunks": write_empty_chunks}
        group.create_array(name, data=data, config=config, **options)
    else:
        options.pop("compressors", None)
        group.array(name, data, write_empty_chunks=write_empty_chunks, **options)


def words_of(command):
    """The arguments that the system's own shell makes of a command."""
    show = f'"{sys.executable}" -c "import json, sys; print(json.dumps(sys.argv[1:]))"'
    return json.loads(subprocess.check_output(f"{show} {command}", shell=True))


def bound_by_permissions():
    """The start of a command that file permissions apply to, even if the tests run as root."""
    if WINDOWS:
        pytest.skip("Windows has no permission bits")
    if os.getuid():
        return []
    prefix = ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search"]
    if not shutil.which("setpriv") or subprocess.call([*prefix, "test", "-r", __file__]):
        pytest.skip("root ignores file permissions, and setpriv cannot change that here")
    return prefix


def with_python_path(*folders):
    """The environment for a process that imports from these folders, and stays on loopback."""
    paths = map(str, [ROOT / "tests/startup", *folders])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def python(code, *arguments, prefix=(), **options):
    """Run code in a fresh interpreter, with warnings as errors, and return what it prints."""
    code = textwrap.dedent(code)
    command = [*prefix, sys.executable, "-W", "error", "-c", code, *map(str, arguments)]
    environment = with_python_path(ROOT / "tests", ROOT)
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
