"""RLlib's JSON lines and Parquet files, from both of its API stacks."""

import base64
import pickle
import struct
import zipfile

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from test_rllib import NAME, as_rows, packed

from builders.story import WALKS, builds, joined, place, write_json

PARQUET = "walk-v0/run-000001-00001/0.parquet"


def batch(walk):
    return {
        "eps_id": np.full(walk.length, 10**18 - walk.number),
        "obs": walk.seen[:-1],
        "new_obs": walk.seen[1:],
        "actions": walk.choices,
        "rewards": walk.rewards,
        "terminateds": walk.terminated,
        "truncateds": walk.truncated,
    }


def readings(dtype, more=lambda walk: {}):
    return [
        w.reading(
            {"observation": w.seen.astype(dtype), "action": w.choices}
            | {"reward": np.float64(w.rewards)}
            | more(w)
        )
        for w in WALKS
    ]


def serialized(rows):
    """`pyarrow.serialize` of an array: four counts, a stream, and an aligned tensor."""
    sink, outline = pa.BufferOutputStream(), pa.table({"list": [0]})
    sink.write(struct.pack("<4i", 0, 1, 0, 0))
    with pa.ipc.new_stream(sink, outline.schema) as writer:
        writer.write_table(outline)
    sink.write(bytes(-sink.tell() % 64))
    pa.ipc.write_tensor(pa.Tensor.from_numpy(rows), sink)
    return base64.b64encode(lz4.frame.compress(sink.getvalue().to_pybytes())).decode()


@builds("rllib", "lists", "packed", "packed twice", "pyarrow", "zipped", "JSON table")
def json_lines(folder, variant):
    pack = {
        "packed": packed,
        "packed twice": lambda rows: packed(np.array([packed(row) for row in rows])),
        "pyarrow": serialized,
    }.get(variant)
    lines = []
    for columns in map(batch, WALKS):
        columns |= {key: pack(columns[key]) for key in ("obs", "new_obs") if pack}
        lines += (
            as_rows(columns) if variant == "JSON table" else [{"type": "SampleBatch"} | columns]
        )
    write_json(folder / NAME, *lines)
    if variant == "zipped":
        with zipfile.ZipFile(
            (folder / NAME).with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED
        ) as file:
            file.write(folder / NAME, NAME)
        (folder / NAME).unlink()
    return readings(np.float32 if pack else np.float64)


@builds("rllib")
def agents_across_files(folder):
    """Three agents of one episode, under two policies. Files count from 9, which sorts last."""

    def part(walks, rows):
        def column(key):
            counts = [{"agent_index": [w.number] * w.length, "t": range(w.length)} for w in walks]
            whole = [batch(w) | more for w, more in zip(walks, counts, strict=True)]
            return np.concatenate([each[key][rows] for each in whole])

        columns = {key: column(key) for key in (*batch(walks[0]), "agent_index", "t")}
        return columns | {"eps_id": [7] * len(columns["t"])}

    for number, rows in ((9, slice(2)), (10, slice(2, None))):
        policies = {"blue": part(WALKS[:2], rows), "red": part(WALKS[2:], rows)}
        line = {"type": "MultiAgentBatch", "count": 2, "policy_batches": policies}
        write_json(folder / NAME.replace("_0.json", f"_{number}.json"), line)
    return readings(np.float64)


@builds("rllib", "table of lists", "table of packed", "table of tensors", "table of pickles")
def table(folder, variant):
    def tagged(name, metadata=""):
        return {"ARROW:extension:name": f"ray.data.{name}", "ARROW:extension:metadata": metadata}

    cell, kind, tags = {
        "table of lists": (list, pa.list_(pa.float32()), None),
        "table of packed": (packed, pa.string(), None),
        "table of tensors": (list, pa.large_list(pa.float32()), tagged("arrow_tensor_v2", "[3,1]")),
        "table of pickles": (pickle.dumps, pa.large_binary(), tagged("arrow_pickled_object")),
    }[variant]
    columns = {key: joined(lambda walk, key=key: batch(walk)[key]) for key in batch(WALKS[0])}
    seen = {key: columns.pop(key) for key in ("obs", "new_obs")}
    columns |= {"eps_id": [f"{n:032x}" for n in columns["eps_id"]], "agent_id": pa.nulls(12)}
    rows = pa.table(columns | {"rewards": np.float64(columns["rewards"])})
    for key, column in seen.items():
        cells = pa.array(list(map(cell, column)), kind)
        rows = rows.append_column(pa.field(key, kind, metadata=tags), cells)
    pq.write_table(rows, place(folder / PARQUET))
    is_shaped = variant == "table of tensors"
    return readings(np.float32, lambda w: {"observation": w.seen[..., None]} if is_shaped else {})


def msgpack_numpy(value):
    described = {b"nd": bool(value.ndim), b"type": value.dtype.str, b"data": value.tobytes()}
    return described | ({b"kind": b"", b"shape": value.shape} if value.ndim else {})


@builds("rllib", "episodes", "finalized episodes")
def episodes(folder, variant):
    """Each is in two chunks, the second looking one step back. A later write repeats the first."""

    def chunk(walk, start, stop):
        def buffer(rows, spare=0):
            data, is_whole = rows[max(start - 1, 0) : stop + spare], variant != "episodes"
            data = data if is_whole else list(data)
            return {"data": data, "lookback": min(start, 1), "finalized": is_whole, "space": None}

        state = {
            "id_": f"{walk.number:032x}",
            "agent_id": None,
            "module_id": None,
            "observations": buffer(walk.seen, 1),
            "actions": buffer(walk.choices),
            "rewards": buffer(np.float64(walk.rewards)),
            "infos": buffer([{}] * len(walk.seen), 1) | {"finalized": False},
            "extra_model_outputs": {"action_logp": buffer(-walk.rewards)},
            "is_terminated": walk.terminated[stop - 1],
            "is_truncated": walk.truncated[stop - 1],
            "t_started": start,
            "t": stop,
        }
        return msgpack.packb(state, default=msgpack_numpy)

    chunks = [chunk(w, *span) for w in WALKS for span in ((0, 2), (2, w.length))]
    for path, items in ((PARQUET, chunks[:3]), (PARQUET.replace("01/", "02/"), chunks)):
        pq.write_table(pa.table({"item": items}), place(folder / path))
    return readings(np.float32, lambda walk: {"info/action_logp": -walk.rewards})
