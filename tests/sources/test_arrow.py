"""Arrow files, whose offsets pyarrow follows without a check."""

import struct

import pyarrow as pa
import pytest

from replaytool import ReplayError, convert


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_offset_outside_its_column_is_reported(tmp_path, out, writer):
    table = pa.table({"obs": [0.5, 1.5, 2.5], "action": [0, 1, 0], "task": ["reach"] * 3})
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema) as stream:
        stream.write_table(table)
    offsets, wrong = struct.pack("<4i", 0, 5, 10, 15), struct.pack("<4i", 0, 1 << 30, 10, 15)
    (tmp_path / "steps.arrow").write_bytes(sink.getvalue().to_pybytes().replace(offsets, wrong))
    with pytest.raises(ReplayError, match="steps.arrow: .*out of bounds") as caught:
        convert(tmp_path / "steps.arrow", out)
    assert "cannot be parsed" in str(caught.value)  # and so is not taken for a bug in the reader
