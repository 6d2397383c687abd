"""The README and the manual: their code runs, their links lead somewhere, and they miss nothing.

A page's blocks run in order, in one namespace, in a folder that holds the `inputs`:

    python      is run, or skipped if it imports a trainer that is not installed
    sh          has a command on each line. `replaytool` is run. Of `pip install` and the project's
                scripts, which CI runs, the names are checked
    console     is a `$ replaytool` command, and lines that it must print
    bash        is a Slurm job, which `test_the_slurm_job_runs` runs
    json, toml  must parse
    text        is output or a listing, so it must not look like code

Any other block fails.
"""

import importlib.util
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli
from helpers import ROOT, cli, pictures
from markdown_it import MarkdownIt

import replaytool
from replaytool.cli import main
from replaytool.show.clip import write_clip
from replaytool.sources import FORMATS
from replaytool.versions import gymnasium_states_autoreset_mode

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINERS = "torch", "torchdata", "stable_baselines3", "mushroom_rl", "lerobot"
LOOKS_LIKE_CODE = re.compile(
    r"^\s*(\$ |>>> |(replaytool|pip|python3?|import) |from \S+ import |scripts/\w+( |$)"
    r"|[\w.]+\(|[\w., ]+ = \S)",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(text):
    """However they are fenced or indented, as a Markdown parser finds them."""
    return [
        Block(token.info.strip(), token.content, token.map[0] + 1)
        for token in MarkdownIt().parse(text)
        if token.type in ("fence", "code_block")
    ]


FIRST_PAGES = ["README.md", "docs/tutorial.md"]
LATER_PAGES = [p for p in PAGES if blocks(read(p)) and p.name not in ("README.md", "tutorial.md")]


def write_lerobot(root, episodes=2, length=40):
    steps = np.arange(episodes * length)
    joints = np.sin(steps[:, None] / 9 + np.arange(6)).astype(np.float32)
    rows = {"episode_index": steps // length, "frame_index": steps % length}
    rows |= {"timestamp": (steps % length / 10).astype(np.float32)}
    features = {name: {"dtype": values.dtype.name, "shape": [1]} for name, values in rows.items()}
    for name in ("observation.state", "action"):
        rows[name], features[name] = list(joints), {"dtype": "float32", "shape": [6]}
    features[camera := "observation.images.top"] = {"dtype": "video", "shape": [24, 40, 3]}
    numbers = np.arange(episodes)
    index = {"episode_index": numbers, "length": [length] * episodes}
    index[f"videos/{camera}/from_timestamp"] = numbers * length / 10
    index[f"videos/{camera}/to_timestamp"] = (numbers + 1) * length / 10
    (root / "meta/episodes").mkdir(parents=True)
    pq.write_table(pa.table(rows), root / "rows.parquet")
    pq.write_table(pa.table(index), root / "meta/episodes/0.parquet")
    write_clip(root / "top.mp4", pictures(len(steps)), 10)
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": episodes, "features": features}
    paths = {"data_path": "rows.parquet", "video_path": "top.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | paths))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the pages take their reader to have."""
    folder = tmp_path_factory.mktemp("inputs")
    cli("demo", folder)
    (folder / "demo.zarr").rename(folder / "out.zarr")
    write_lerobot(folder / "lerobot_or_rlds")
    steps = [(np.full(4, t), t % 2, 1.0, np.full(4, t + 1), t % 5 == 4) for t in range(20)]
    (folder / "saved.pkl").write_bytes(pickle.dumps(steps))
    rows = "".join(f"{t // 5},{t}.5,{-t}.5,0.{t},{t % 3}\n" for t in range(20))
    (folder / "log.csv").write_text("run,x,y,angle,key\n" + rows)
    walks = np.random.default_rng(0).normal(size=(3, 20, 14)).cumsum(1)
    np.save(folder / "matrix.npy", walks[0])
    np.savez(folder / "stack.npz", obs=walks[..., :11], action=walks[..., 11:])
    return folder


def run_command(line):
    """What it prints."""
    match shlex.split(line, comments=True):
        case []:
            pass
        case ["replaytool", *arguments]:
            result = cli(*arguments)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            return result.output
        case ["pip", "install", *_]:
            known = tomli.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
            for extras in re.findall(r"\[(.*?)\]", line):
                assert set(extras.split(",")) <= set(known), line
        case ["lerobot-train", *arguments]:  # `test_lerobot.py` trains, with a small network
            roots = [each.split("=")[1] for each in arguments if each.startswith("--dataset.root=")]
            assert roots and all(os.path.isfile(f"{root}/meta/info.json") for root in roots), line
        case ["scripts/benchmark", *sections]:
            assert all((ROOT / f"benchmarks/{name}.py").is_file() for name in sections), line
        case [script, *_] if script.startswith(("scripts/", ".ci/")):
            assert (ROOT / script).is_file(), line
        case _:
            pytest.fail(f"No test runs this command: {line}")
    return ""


def run_page(name, text):
    """Returns the trainers that were missed."""
    namespace, missed = {"__name__": "page"}, set()
    for language, code, line in blocks(text):
        if language == "python":
            imported = re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE)
            absent = {t for t in TRAINERS if t in imported and not importlib.util.find_spec(t)}
            missed |= absent
            if not absent:
                exec(compile("\n" * line + code, name, "exec"), namespace)
        elif language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                run_command(command)
        elif language == "console" and code.startswith("$ replaytool "):
            command, *shown = code.splitlines()
            printed = [each.split() for each in run_command(command[2:]).splitlines()]
            assert [each for each in shown if each.split() not in printed] == []
        elif language in ("json", "toml"):
            (json if language == "json" else tomli).loads(code)
        else:
            is_output = language == "text" and not LOOKS_LIKE_CODE.search(code)
            assert is_output or code == slurm_job(), f"{name}:{line}: no test runs this block"
    namespace.clear()
    return missed


def slurm_job():
    [job] = [b.code for b in blocks(read(ROOT / "docs/cluster.md")) if b.language == "bash"]
    return job


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(?!page|replaytool)")
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # which torchdata calls
@pytest.mark.parametrize("page", LATER_PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_every_block_runs(page, inputs, tmp_path, monkeypatch, request):
    if page.name == "remote.md":
        server = request.getfixturevalue("bucket").server
        shutil.copytree(inputs / "data", server.root / "bucket/raw")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.options["key"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.options["secret"])
    if "RecordVectorEpisodes(" in read(page) and not gymnasium_states_autoreset_mode():
        pytest.skip("needs Gymnasium 1.1")
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    if missed := run_page(str(page), read(page)):
        pytest.skip(f"ran all but the blocks that need {', '.join(sorted(missed))}")


@pytest.mark.parametrize(
    "text",
    [
        "```py\nprint(1)\n```",
        "```\nprint(1)\n```",
        "~~~shell\nreplaytool demo\n~~~",
        "    print(1)",
        "- A list\n\n  ```text\n  replaytool demo\n  ```",
        "```text\nstore = open_store(path)\n```",
        "```bash\n#SBATCH --ntasks=2\n```",
        "```sh\nls\n```",
        "```sh\nreplaytool stats --no-such-flag\n```",
        '```sh\npip install ".[no-such-extra]"\n```',
        "```console\n$ replaytool --version\nsomething else\n```",
    ],
)
def test_a_block_cannot_escape(text):
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_page("page", text)


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm is for Linux")
@pytest.mark.slow
def test_the_slurm_job_runs(inputs, tmp_path):
    """With a real Dask that is held to loopback, and an `srun` that starts one task here."""
    shutil.copytree(inputs / "data", tmp_path / "basalt")
    prelude = """
        set -e
        python() { command "$PYTHON" "$@"; }
        replaytool() { python -m replaytool "$@"; }
        srun() { "$@" --no-nanny --local-directory .; }
        dask() {
            if [ "$1" = scheduler ]; then set -- "$@" --port 0; fi
            python -m dask "$@" --host 127.0.0.1 --dashboard-address 127.0.0.1:0
        }
    """
    slurm = {"SCRATCH": str(tmp_path), "SLURM_JOB_ID": "1", "SLURM_NTASKS": "1"}
    with subprocess.Popen(
        ["bash", "-c", prelude + slurm_job()],
        cwd=tmp_path,
        env=os.environ | slurm | {"PYTHON": sys.executable},
        start_new_session=True,
    ) as job:
        try:
            assert job.wait(120) == 0
        finally:
            os.killpg(job.pid, signal.SIGKILL)  # as Slurm does when the script ends
    store = replaytool.open_store(tmp_path / "basalt.zarr")
    assert store.fields["observation/pov"].shape == (128, 128, 3)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_and_the_index_list_every_page():
    names = [page.name for page in PAGES[1:]]
    readme = read(ROOT / "README.md").partition("## Documentation")[2]
    assert [name for name in names if f"](docs/{name})" not in readme] == []
    index = read(ROOT / "docs/index.md")
    assert [name for name in names if f"]({name}) |" not in index] == ["index.md"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(?!page|replaytool)")
@pytest.mark.parametrize("name", FIRST_PAGES)
@pytest.mark.slow
def test_the_first_pages_run_with_only_a_robot_dataset(name, tmp_path, monkeypatch):
    write_lerobot(tmp_path / "lerobot_or_rlds")
    monkeypatch.chdir(tmp_path)
    if missed := run_page(name, read(ROOT / name)):
        pytest.skip(f"ran all but the blocks that need {', '.join(sorted(missed))}")


def test_every_flag_format_and_public_name_is_documented():
    flags = [
        p.opts[-1] for c in main.commands.values() for p in c.params if p.opts[-1].startswith("-")
    ]
    for page, names in {"commands": flags, "sources": FORMATS, "api": replaytool.__all__}.items():
        spans = re.findall(r"`([^`\n]+)`", read(ROOT / f"docs/{page}.md"))
        documented = {span.split()[0] for span in spans if span.strip()}
        assert [name for name in names if name not in documented] == []
