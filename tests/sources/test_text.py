"""The encodings and line ends of JSON lines."""

import json

import pytest
from helpers import lengths

from replaytool import convert
from replaytool.errors import BadReplayError


def saved(folder, encoding, newline):
    step = {"obs": [[0.0]], "actions": [0], "rewards": [1], "dones": [True]}
    batches = [step | {"eps_id": [n], "task": [task]} for n, task in enumerate(["tea", "café"])]
    lines = (json.dumps(batch, ensure_ascii=False) for batch in batches)
    (folder / "batches.json").write_text("\n".join(lines), encoding, newline=newline)
    return folder / "batches.json"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_and_line_ending_do_not_change_the_result(
    tmp_path, converted, encoding, newline
):
    store = converted(saved(tmp_path, encoding, newline))
    assert lengths(store) == [1, 1]
    assert set(store.fields["info/task"].categories) == {"tea", "café"}


def test_text_that_is_not_utf_8_is_reported_with_its_line(tmp_path, out):
    with pytest.raises(BadReplayError, match="batches.json, line 2: .*UTF-8"):
        convert(saved(tmp_path, "cp1252", "\r\n"), out)
