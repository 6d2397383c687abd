import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import loopback
import numpy as np
import pytest
import servers
from hypothesis import HealthCheck, settings

from replaytool import convert, open_store, verify
from replaytool.layout import arrays

pytest.register_assert_rewrite("expectations")
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

loopback.enforce()

CORPUS = Path(os.environ.get("REPLAYTOOL_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))


@pytest.fixture(autouse=True)
def stays_on_loopback():
    """Fail a test that tried to leave this machine, even if a library hid the refusal."""
    yield
    assert loopback.take_attempts() == []


@pytest.fixture(scope="module")  # other modules check that no child process is running
def s3(tmp_path_factory):
    if not shutil.which("rclone"):
        pytest.skip("rclone, which serves S3, is not installed. CONTRIBUTING.md says how to get it")
    pytest.importorskip("s3fs")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The default cache's folder. Retries are made quick, since the tests cause many failures."""
    monkeypatch.setenv("REPLAYTOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("replaytool.remote.transfers.PAUSES", (0.001, 0.002, 0.004))
    return tmp_path / "cache"


@pytest.fixture
def bucket(s3, cache):
    """A new bucket. Its `folder` has the objects as files."""
    return s3.new_bucket()


@pytest.fixture
def site(tmp_path, cache):
    """A web server for the files in its `folder`."""
    pytest.importorskip("aiohttp")
    with servers.web_server(tmp_path / "site") as server:
        yield server


@pytest.fixture(scope="session")
def corpus():
    """Real files, read in place. They are other people's, so they are not in the repository."""
    if not CORPUS.is_dir():
        assert "REPLAYTOOL_CORPUS" not in os.environ, f"REPLAYTOOL_CORPUS is no folder: {CORPUS}"
        pytest.skip(f"the corpus of real files is not at {CORPUS}; set REPLAYTOOL_CORPUS")
    return CORPUS


@pytest.fixture
def collections(corpus):
    return corpus / "collections"


@pytest.fixture
def expected(collections):
    return json.loads((collections / "expected.json").read_bytes())


@pytest.fixture
def small_shards(monkeypatch):
    """Shards of 64 KiB, so that a few hundred steps cross many chunk and shard boundaries."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(arrays, "SHARD_BYTES", 65536)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def converted(tmp_path):
    """Convert a source, check that the store holds what was read, and open the store."""
    numbers = itertools.count()

    def run(source, **options):
        path = tmp_path / f"converted{next(numbers)}.zarr"
        report = convert(source, path, **options)
        assert len(report.messages) == len(report.notes) + len(report.warnings)
        assert verify(path, source).damage == []
        return open_store(path)

    return run


@pytest.fixture
def saved_tree(tmp_path):
    """Return a function that saves Python data as a pickle, or as npz if the name ends so."""

    def save(tree, name="run.pkl"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        if path.suffix == ".npz":
            np.savez(path, **tree)
        else:
            path.write_bytes(pickle.dumps(tree))
        return path

    return save
