"""ML-Agents' demonstrations, with protobuf's wire format written out by hand."""

import gzip
import struct

import numpy as np

from builders.story import WALKS, builds, encoded


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def sized(data):
    return varint(len(data)) + data


def message(*fields):
    """From pairs of a field's number and its value. Zero is left out, and an array is packed."""
    data = b""
    for number, value in fields:
        if isinstance(value, np.ndarray):
            is_float = value.dtype.kind == "f"
            whole = () if is_float else value.astype(int).ravel().tolist()
            value = value.astype("<f4").tobytes() if is_float else b"".join(map(varint, whole))
        if isinstance(value, bytes):
            data += varint(8 * number + 2) + sized(value)
        elif value and isinstance(value, float | np.floating):
            data += varint(8 * number + 5) + struct.pack("<f", value)
        elif value:
            data += varint(8 * number) + varint(int(value))
    return data


def demo(brain, records, closed=True, trailer=True):
    """Unity counts the records on closing, and then repeats the header at the end."""
    header = message((1, 1), (2, b"Walks"), (3, closed * len(records)), (4, closed * 3))
    body = b"".join(map(sized, [message(*brain, (7, b"Walker")), *records]))
    return sized(header).ljust(33, b"\0") + body + header * (closed and trailer)


def outcome(walk, t):
    """What a record says of the step that led to it, which is step `t`."""
    if t < 0:
        return [(10, -7)]
    return [(7, walk.rewards[t]), (8, walk.done[t]), (9, walk.truncated[t]), (10, -7)]


def floats(rows):
    return 13, message((1, np.array(rows.shape)), (4, message((1, rows))))


def pngs(shape, frames, mapping=()):
    more = [(5, np.array(mapping))] if mapping else []
    return 13, message((1, np.array(shape)), (2, 1), (3, b"".join(map(encoded, frames))), *more)


def pairs(sensors, action):
    """Since 0.12: a record for every observation, which holds the action before it."""
    return [
        message(
            (1, message(*outcome(walk, t - 1), *sensors(walk, t))),
            (2, message(*[(n, rows[t - 1] * (t > 0)) for n, rows in action(walk)])),
        )
        for walk in WALKS
        for t in range(walk.length + 1)
    ]


def alone(walk):
    return {"info/group_reward": np.zeros(walk.length, np.float32)}


CONTINUOUS = [(3, np.array([2])), (6, 1)]
VECTORS = pairs(lambda walk, t: [floats(walk.seen[t])], lambda walk: [(1, walk.actions)])


@builds("mlagents", "vectors", "gzipped", "crashed")
def recent(folder, variant):
    data = demo(CONTINUOUS, VECTORS, closed=variant != "crashed")
    if variant == "crashed":
        data += sized(VECTORS[1])[:-5]
    if variant == "gzipped":
        (folder / "Walks.demo.gz").write_bytes(gzip.compress(data))
    else:
        (folder / "Walks.demo").write_bytes(data)
    return [walk.reading(alone(walk)) for walk in WALKS]


@builds("mlagents")
def hybrid_actions_and_named_sensors(folder):
    def forbidden(walk):
        return walk.marks[:, None] % 40 == np.arange(40)

    def sensors(walk, t):
        named = {b"camera": pngs((3, 4, 6), [walk.pixels[t]]), b"body": floats(walk.seen[t])}
        found = [(13, data + message((8, name))) for name, (_, data) in named.items()]
        return [*found, (11, forbidden(walk)[t]), (14, 1), (15, float(t))]

    records = pairs(sensors, lambda walk: [(6, walk.actions), (7, walk.choices[:, None])])
    brain = [(9, message((1, 2), (2, 1), (3, np.array([40]))))]
    (folder / "Walks.demo").write_bytes(demo(brain, records))
    return [
        walk.reading(
            {
                "observation/camera": walk.pixels.transpose(0, 3, 1, 2),
                "observation/body": walk.seen,
                "action/continuous": walk.actions,
                "action/discrete": np.int32(walk.choices[:, None]),
                "info/action_mask": forbidden(walk),
                "info/group_reward": np.arange(1, walk.length + 1, dtype=np.float32),
            }
        )
        for walk in WALKS
    ]


@builds("mlagents", "stacked grey", "five channels")
def several_pngs(folder, variant):
    is_grey = variant == "stacked grey"
    mapping = [0, 0, 0, 1, 1, 1] if is_grey else [0, 1, 2, 3, 4, -1]

    def channels(walk):
        return np.concatenate([walk.pixels, walk.pixels + 100], 3)[..., : 2 if is_grey else 5]

    def sensors(walk, t):
        image = channels(walk)[t]
        return [pngs(image.shape, np.split(image[..., mapping], 2, axis=2), mapping)]

    records = pairs(sensors, lambda walk: [(1, walk.actions)])
    (folder / "Walks.demo").write_bytes(demo(CONTINUOUS, records))
    return [walk.reading({"observation": channels(walk)} | alone(walk)) for walk in WALKS]


@builds("mlagents", "0.10", "0.11", "converted by Unity")
def old(folder, variant):
    """The agent was reset before its done record was written, so final observations are lost."""
    moments = [(w, t) for w in WALKS for t in range(w.length + (w.ending == "unfinished"))]
    records = []
    for (earlier, step), (walk, t) in zip([(None, -1), *moments], moments, strict=False):
        info, frame = outcome(earlier, step), walk.pixels[t]
        if variant == "converted by Unity":
            info += [pngs(frame.shape, [frame]), floats(walk.seen[t])]
            action = [(1, np.float32([walk.choices[t]]))] if t < walk.length else []
            records.append(message((1, message(*info)), (2, message(*action))))
        else:
            image = (2, encoded(frame)) if variant == "0.10" else pngs(frame.shape, [frame])
            action = np.float32([earlier.choices[step] if earlier else 0])
            records.append(message((1, walk.seen[t]), image, (4, action), *info))
    brain = [(1, 3), (2, 1), (3, np.array([40]))]
    brain += [(4, message((1, 6), (2, 4)))] * (variant == "0.10")
    data = demo(brain, records, trailer=variant != "converted by Unity")
    (folder / "Walks.demo").write_bytes(data)
    return [
        w.reading(
            {"observation/0": w.pixels, "observation/1": w.seen}
            | {"action": np.int32(w.choices[:, None])}
            | {"info/action_mask": np.zeros((w.length, 40), bool)}
            | alone(w),
            final=w.ending == "unfinished",
        )
        for w in WALKS
    ]
