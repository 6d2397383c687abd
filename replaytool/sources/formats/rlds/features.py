"""`features.json`: what each key of a record holds."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from replaytool.schema import DTYPES
from replaytool.sources.errors import MalformedError

STEPS = "steps"
# Older files name a Python class, where newer ones have these keys.
_KEYS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
}
_MAX_DEPTH = 32


class Leaf(NamedTuple):
    """An axis of unknown size is -1. `encoding` is that of an array saved as bytes."""

    path: tuple[str, ...]
    kind: Literal["array", "text", "image", "ragged", "unknown"]
    dtype: str = "object"
    shape: tuple[int, ...] = ()
    encoding: str = "none"

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def is_readable(self) -> bool:
        return self.kind in ("array", "text", "image")


def leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[Leaf]:
    if len(path) > _MAX_DEPTH:
        raise MalformedError("its features nest without end")
    kind, content = _unwrapped(node)
    if kind == "sequence" and path == (STEPS,):
        kind, content = _unwrapped(content["feature"])
    elif path == (STEPS,):
        return
    if kind == "featuresDict":
        for name, member in content.items():
            yield from leaves(member, (*path, name))
    elif kind in ("tensor", "image"):
        yield _shaped(path, kind, content)
    elif kind == "classLabel":
        yield Leaf(path, "array", "int64")
    else:
        yield Leaf(
            path, "text" if kind == "text" else "ragged" if kind == "sequence" else "unknown"
        )


def _unwrapped(node: Any) -> tuple[str | None, Any]:
    if "content" in node:
        return _KEYS.get(node["type"].rpartition(".")[2]), node["content"]
    if "featuresDict" in node:
        return "featuresDict", node["featuresDict"].get("features", {})
    return next(((key, node[key]) for key in _KEYS.values() if key in node), (None, None))


def _shaped(path: tuple[str, ...], kind: str, content: Any) -> Leaf:
    sizes = content.get("shape") or []
    sizes = sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes
    shape = tuple(-1 if size is None else max(-1, int(size)) for size in sizes)
    if kind == "image":
        dtype, shape = content.get("dtype") or "uint8", shape or (-1, -1, 3)
        is_known = dtype in ("uint8", "uint16", "float32") and len(shape) in (2, 3)
        return Leaf(path, "image", dtype, shape) if is_known else Leaf(path, "unknown")
    dtype, encoding = content["dtype"], (content.get("encoding") or "none").lower()
    if min(shape, default=1) < 1:
        return Leaf(path, "ragged")
    if dtype in ("string", "str", "object"):
        return Leaf(path, "text", shape=shape)
    if dtype not in DTYPES or encoding not in ("none", "bytes", "zlib"):
        return Leaf(path, "unknown")
    return Leaf(path, "array", dtype, shape, encoding)
