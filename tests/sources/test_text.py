"""The encodings and line ends of JSON lines."""

import json

import pytest
from helpers import lengths

from replaytool import ReplayError, convert


def saved(folder, encoding, newline):
    step = {"obs": [[0.0]], "actions": [0], "rewards": [1], "dones": [True]}
    batches = [step | {"eps_id": [n], "task": [task]} for n, task in enumerate(["tea", "café"])]
    lines = (json.dumps(batch, ensure_ascii=False) for batch in batches)
    (folder / "batches.json").write_text("\n".join(lines), encoding, newline=newline)
    return folder / "batches.json"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_they_change_nothing(tmp_path, converted, encoding, newline):
    store = converted(saved(tmp_path, encoding, newline))
    assert lengths(store) == [1, 1]
    assert set(store.fields["info/task"].categories) == {"tea", "café"}


def test_a_code_page_is_named_with_its_line(tmp_path, out):
    with pytest.raises(ReplayError, match="line 2: is not UTF-8 text. Save it again as UTF-8"):
        convert(saved(tmp_path, "cp1252", "\r\n"), out)
