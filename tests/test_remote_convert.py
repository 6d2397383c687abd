"""Converting from and to URLs: the same stores as from local files, whatever the server does."""

import json
import pickle
import shutil
import socket
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import loopback
import numpy as np
import pytest
from helpers import cli, codes, contents, episode, files_of, python, write_npz, write_store
from servers import SECRET

from replaytool import (
    ReplayBuffer,
    ReplayError,
    add_field,
    convert,
    create_store,
    inspect,
    open_store,
    verify,
)
from replaytool.errors import ExistsError, RemoteError

LENGTHS = [30, 7, 300]


@pytest.fixture
def reference(tmp_path):
    convert(write_npz(tmp_path / "data", LENGTHS), tmp_path / "reference.zarr")
    return contents(tmp_path / "reference.zarr")


def test_appends_recognise_files_by_their_etags(bucket, out):
    data = write_npz(bucket.folder / "data", LENGTHS)
    options = {"storage_options": bucket.options, "append": True}
    assert convert(f"{bucket.url}/data", out, **options).num_episodes == 3
    shutil.copyfile(data / "ep0.npz", data / "same")
    (data / "same").replace(data / "ep0.npz")
    write_npz(data, [4], first=3)
    report = convert(f"{bucket.url}/data/", out, **options)
    assert (report.num_episodes, codes(report)["unchanged-files"]) == (1, 3)
    assert verify(out, f"{bucket.url}/data", storage_options=bucket.options).compared_episodes == 4
    np.savez(data / "ep1.npz", **episode(9, 7))
    with pytest.raises(ReplayError, match="ep1.npz.*changed"):
        convert(f"{bucket.url}/data", out, **options)


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("name", ["data", "data.zip", "data.tar"])
def test_a_web_server_gives_folders_and_archives(
    site, tmp_path, out, reference, name, serves_ranges
):
    site.serves_ranges = serves_ranges
    folder = site.folder / "a b%é"
    shutil.copytree(tmp_path / "data", folder / "data")
    shutil.make_archive(folder / "data", "zip", tmp_path / "data")
    with tarfile.open(folder / "data.tar", "w") as archive:
        archive.add(tmp_path / "data", ".")
    url = f"{site.url}/a b%25é/{name}"
    convert(url, out)
    assert contents(out) == reference and inspect(url).format == "npz"


def test_no_file_is_lost_for_how_an_index_page_spells_its_link(site, out, monkeypatch):
    links = {
        "a+b": '"a&#43;b.npz"',
        "it's": '"it\'s.npz"',
        "bare": "bare.npz",
        "absolute": "'/run%281%29/absolute.npz'",
    }
    (folder := site.folder / "run(1)").mkdir()
    for number, name in enumerate(links):
        np.savez(folder / f"{name}.npz", **episode(number, 4))
    others = ['"../"', '"?sort=name"', '"#top"']
    page = "".join(f"<a href={link}>link</a>" for link in [*links.values(), *others])

    def list_directory(handler, path):
        handler._send(200, page.encode(), {"Content-Type": "text/html"})

    monkeypatch.setattr(site.RequestHandlerClass, "list_directory", list_directory)
    convert(f"{site.url}/run(1)", out)
    assert {each.id for each in open_store(out).episodes} == set(links)


def test_a_folder_is_found_if_the_server_needs_its_slash(site, tmp_path, out, reference):
    shutil.copytree(tmp_path / "data", site.folder / "data")
    site.fault = lambda method, path: 404 if path == "/data" else None
    convert(f"{site.url}/data/", out)
    assert contents(out) == reference


def test_an_output_is_never_written_under_part_of_its_name(bucket, tmp_path, reference):
    with pytest.raises(ReplayError, match="cannot be written to a URL that has"):
        convert(tmp_path / "data", f"{bucket.url}/a?.zarr", storage_options=bucket.options)
    assert not list(bucket.folder.iterdir())
    for url in (f"{tmp_path.as_uri()}/a#1.zarr", f"file://runs/{tmp_path.as_posix()}/a"):
        with pytest.raises(ReplayError, match="Pass a plain path"):
            convert(tmp_path / "data", url)


def test_any_file_system_of_fsspec_serves(cache, tmp_path, out, reference):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(str(tmp_path / "data"), "/lab/data", recursive=True)
    try:
        convert("memory://lab/data", "memory://lab/out.zarr")
        assert contents(open_store("memory://lab/out.zarr")) == reference
    finally:
        memory.rm("/lab", recursive=True)
    convert((tmp_path / "data").as_uri(), out.as_uri())
    assert contents(out) == reference


@pytest.mark.slow
def test_the_hubs_client_reads_sources_and_stores(site, tmp_path, out, reference):
    pytest.importorskip("huggingface_hub")
    shutil.copytree(tmp_path / "data", site.folder / "runs/data")
    (site.folder / "runs/README.md").write_text("Runs")
    shutil.copytree(tmp_path / "reference.zarr", site.folder / "runs/a.zarr")
    code = """
        import os, sys
        os.environ.update(HF_ENDPOINT=sys.argv[1], HF_HUB_OFFLINE="0", HF_HOME=sys.argv[2] + ".hf")
        import pytest
        from helpers import contents
        from replaytool import convert, open_store

        options = {"storage_options": {"endpoint": sys.argv[1], "token": "hf_test"}}
        convert("hf://datasets/lab/runs/data", sys.argv[2], **options)
        store = open_store("hf://datasets/lab/runs/a.zarr", **options)
        assert contents(store) == contents(sys.argv[2])
        with pytest.raises(FileNotFoundError, match="hf://datasets/lab/absent"):
            convert("hf://datasets/lab/absent", sys.argv[2] + "2", **options)
    """
    python(code, site.url, out)
    assert contents(out) == reference


def test_detection_samples_many_files_and_a_bad_one_is_still_found(bucket, out):
    data = write_npz(bucket.folder / "data", [3] * 60)
    (data / "ep41.npz").write_bytes(b"PK" + bytes(99))
    bucket.server.fault = lambda method, path: 403 if "ep20.npz" in path else None
    with pytest.raises(RemoteError, match="ep20.npz"):
        convert(f"{bucket.url}/data", out, storage_options=bucket.options, skip_bad=True)
    bucket.server.reset()
    report = convert(f"{bucket.url}/data", out, storage_options=bucket.options, skip_bad=True)
    assert report.num_episodes == 59 and "ep41.npz" in report.skipped[0]
    assert len(bucket.server.fetched()) < 60 + 15


def test_a_sample_never_decides_that_files_are_left_out(site, out):
    write_npz(site.folder / "data", [3, 3], first=4)
    for number in (0, 1, 2, 3, *range(6, 15)):
        np.savez(site.folder / f"data/ep{number}.npz", weights=np.ones((3, 3)))
    local = convert(site.folder / "data", out, dry_run=True, skip_bad=True)
    assert convert(f"{site.url}/data", out, skip_bad=True).num_episodes == local.num_episodes == 2


@pytest.mark.parametrize("fault", ["drop", "short", 503, 404])
@pytest.mark.parametrize("name", ["data", "data.zip"])
def test_no_failed_request_is_taken_for_a_bad_replay(site, tmp_path, reference, name, fault):
    """From each request on in turn, the server fails. The result is the whole store or an error."""
    shutil.copytree(tmp_path / "data", site.folder / "data")
    shutil.make_archive(site.folder / "data", "zip", tmp_path / "data")
    convert(f"{site.url}/{name}", tmp_path / "first.zarr")
    for count in range(len(site.requests)):
        site.reset()
        site.fault = lambda method, path, count=count: fault if site.requests[count:] else None
        try:
            report = convert(f"{site.url}/{name}", tmp_path / f"{count}.zarr", skip_bad=True)
        except (RemoteError, FileNotFoundError):
            assert not (tmp_path / f"{count}.zarr").exists()
        else:
            assert report.skipped == [] and contents(report.output) == reference


def test_throttling_and_dropped_connections_are_retried(bucket, tmp_path, reference):
    shutil.copytree(tmp_path / "data", bucket.folder / "data")
    counts = {}

    def fault(method, path):
        counts[method, path] = counts.get((method, path), 0) + 1
        return (
            {1: "drop", 2: 503}.get(counts[method, path]) if "c.0" in path or "ep" in path else None
        )

    bucket.server.fault = fault
    convert(f"{bucket.url}/data", f"{bucket.url}/a.zarr", storage_options=bucket.options)
    assert contents(bucket.folder / "a.zarr") == reference


def test_a_file_that_is_replaced_while_it_is_read_is_an_error(site, out):
    def save(value):
        np.savez(site.folder / "run.npz", obs=np.full((9000, 99), value), action=np.arange(9000))

    save(1.0)
    with pytest.raises(RemoteError, match="replaced while it was being read"):
        convert(f"{site.url}/run.npz", out, skip_bad=True, on_progress=lambda progress: save(2.0))


def test_each_mistake_has_its_own_message(bucket, out, monkeypatch):
    write_npz(bucket.folder / "data", [3])
    options = bucket.options
    for url, given, expected in [
        (f"{bucket.url}/data", options | {"secret": "wrong-secret"}, "access was refused"),
        (f"{bucket.url}/data", {"endpoint_url": options["endpoint_url"]}, "refused.*credentials"),
        ("s3://absent/data", options, "bucket does not exist"),
        (f"{bucket.url}/absent", options, "no such file or folder"),
        (f"{bucket.url}/data", options | {"kye": "wrong-secret"}, "kye"),
        ("nonsense://a/b", {}, "does not know the protocol"),
        (f"zip://a::{bucket.url}/a.zip", options, "chained"),
    ]:
        with pytest.raises(ReplayError, match=expected) as caught:
            convert(url, out, storage_options=given)
        assert "wrong-secret" not in str(caught.value)
    with pytest.raises(ReplayError, match="bucket does not exist"):
        convert(bucket.folder / "data", "s3://absent/a.zarr", storage_options=options)
    with pytest.raises(ReplayError, match="http or s3"):
        convert(f"{bucket.server.url}/data", f"{bucket.url}/a.zarr", storage_options=options)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"replaytool\[gcs\]"):
        convert("gs://bucket/data", out)


@pytest.mark.slow
def test_a_signed_url_is_used_by_the_workers_and_kept_nowhere(site, cache, tmp_path, out):
    write_npz(tmp_path / "data", [3000] * 3)
    shutil.make_archive(site.folder / "data", "tar", tmp_path / "data")
    site.fault = lambda method, path: None if path.endswith(f"?sig={SECRET}") else 403
    url = f"{site.url}/data.tar?sig={SECRET}".replace("://", f"://me:{SECRET}@")
    results = [cli("convert", url, out, "-j2"), cli("verify", out, "--against", url, "-j2")]
    assert [result.exit_code for result in results] == [0, 0]
    site.fault = lambda method, path: 500
    results += [cli(*command) for command in (["inspect", url], ["stats", url], ["demo", url])]
    with pytest.raises(RemoteError) as caught:
        convert(url, tmp_path / "other.zarr")
    assert caught.value.__cause__ is None and caught.value.__context__ is None
    texts = [str(caught.value), *(result.output for result in results), str(files_of(out))]
    assert not [text for text in texts if SECRET in text]
    assert open_store(out).conversions[0]["sources"][0]["path"] == f"{site.url}/data.tar"


def test_an_upload_ends_with_the_root_and_resumes(bucket, cache, tmp_path, reference):
    url, server = f"{bucket.url}/a.zarr", bucket.server
    server.fault = lambda method, path: "drop" if "steps/reward/c.0" in path else None
    with pytest.raises(RemoteError, match="steps/reward/c.0"):
        convert(tmp_path / "data", url, storage_options=bucket.options)
    with pytest.raises(FileNotFoundError, match="upload is not finished"):
        open_store(url, storage_options=bucket.options)
    sent = set(files_of(bucket.folder / "a.zarr"))
    server.reset()
    report = convert(tmp_path / "data", url, storage_options=bucket.options)
    puts = [path.split("a.zarr/")[1] for method, path in server.requests if method == "PUT"]
    assert puts[-1] == "zarr.json" and len(sent) > 5 and sent.isdisjoint(puts)
    assert (report.resumed_episodes, str(pickle.loads(pickle.dumps(report)).output)) == (3, url)
    assert contents(bucket.folder / "a.zarr") == reference
    assert verify(url, tmp_path / "data", storage_options=bucket.options).remarks == []
    assert not list((cache / "uploads").iterdir())


@pytest.mark.parametrize("stop_at", [0, 2, 20, 70, 100, None])
def test_an_overwrite_gives_a_whole_store_or_none_and_deletes_nothing_else(
    bucket, tmp_path, reference, stop_at
):
    url, folder = f"{bucket.url}/a.zarr", bucket.folder / "a.zarr"
    with create_store(folder) as writer:
        writer.add_episode(episode(5, 9) | {"info/old": np.arange(9)})
    old = contents(folder)
    others = [folder / "notes.txt", folder / "steps/mine.txt", bucket.folder / "a.zarr.bak"]
    for path in others:
        path.write_text("mine")
    with pytest.raises(ExistsError, match="--overwrite"):
        convert(tmp_path / "data", url, storage_options=bucket.options)
    if stop_at is not None:
        writes = []
        bucket.server.fault = lambda method, path: (
            method in ("PUT", "DELETE") and (writes.append(path) or len(writes) > stop_at) and 403
        )
        with pytest.raises(RemoteError):
            convert(tmp_path / "data", url, storage_options=bucket.options, overwrite=True)
        assert not (folder / "zarr.json").exists() or contents(folder) == old
        bucket.server.reset()
    convert(tmp_path / "data", url, storage_options=bucket.options, overwrite=True)
    assert contents(folder) == reference and all(path.exists() for path in others)
    extra = files_of(folder).keys() - files_of(tmp_path / "reference.zarr").keys()
    assert extra == {"notes.txt", "steps/mine.txt"}


def test_what_cannot_be_made_safe_is_refused(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_npz(bucket.folder / "data", [3])
    write_store(bucket.folder / "a.zarr", [3])
    before = files_of(bucket.folder)
    url, options = f"{bucket.url}/a.zarr", {"storage_options": bucket.options}
    for expected, call in {
        "cannot be appended": lambda: convert(data, url, append=True, **options),
        "not an intact": lambda: convert(data, f"{bucket.url}/data", overwrite=True, **options),
        "same as the source": lambda: convert(url, url, overwrite=True, **options),
        "over hf": lambda: convert(data, "hf://datasets/lab/runs"),
        "a.zarr is a URL": lambda: create_store(url),
        "is a URL, but": lambda: ReplayBuffer(url, 10),
        "local path": lambda: add_field(url, "info/x", len),
        "lost a slash": lambda: convert(data, Path(url)),
    }.items():
        with pytest.raises(ReplayError, match=expected):
            call()
    for command in (["export", "--format=minari", url, url], ["show", url, "-o", f"{url}.png"]):
        assert "local path" in cli(*command, *bucket.flags).output
    assert convert(data, f"{bucket.url}/b.zarr", dry_run=True, **options).num_episodes == 1
    assert files_of(bucket.folder) == before and not list(tmp_path.glob("s3*"))


def test_a_marker_cannot_make_an_upload_delete_outside_its_url(bucket, tmp_path, reference):
    (bucket.folder / "a.zarr").mkdir()
    (bucket.folder / "precious").write_text("mine")
    marker = {"store_id": None, "files": ["../precious"]}
    (bucket.folder / "a.zarr/.replaytool-upload").write_text(json.dumps(marker))
    convert(tmp_path / "data", f"{bucket.url}/a.zarr", storage_options=bucket.options)
    assert (bucket.folder / "precious").exists()


def test_the_tests_notice_an_attempt_to_leave_loopback():
    """This only announces a connection to the audit hook. No socket is opened."""
    stream = SimpleNamespace(type=socket.SOCK_STREAM)
    sys.audit("socket.connect", stream, ("127.0.0.1", 80))
    with pytest.raises(ConnectionRefusedError):
        sys.audit("socket.connect", stream, ("elsewhere.invalid", 80))
    python("import sys; assert sys.is_held_to_loopback")
    assert loopback.take_attempts() == ["elsewhere.invalid"]
