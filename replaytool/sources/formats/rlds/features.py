"""Parse an RLDS dataset's `features.json`, which says what each key of a record holds.

The file describes a tree of nested features. This module flattens the tree into its leaves: one
`Leaf` for each array, text or image, with its dtype and shape. The features under `steps` have a
value for each step, and the others describe the whole episode.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from replaytool.schema import DTYPES
from replaytool.sources.errors import MalformedError

STEPS = "steps"
# Older files name the Python class of a feature, and newer ones use the corresponding JSON key.
_KEY_OF_CLASS = {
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
    """A feature that contains no other features.

    Attributes:
        path: The names that lead to it, such as `("steps", "observation", "image")`.
        kind: What it holds. "ragged" (of varying size) and "unknown" features cannot be read.
        dtype: The name of its NumPy dtype.
        shape: The shape of one value. An image's axis of unknown size is -1.
        encoding: "bytes" or "zlib" if each value of an array is saved as a byte string.
        lengths: The fixed length of each `Sequence` that it is in, apart from `steps`, from the
            outermost. These axes come before those of `shape`.
        is_optional: Whether a record may lack it.
    """

    path: tuple[str, ...]
    kind: Literal["array", "text", "image", "ragged", "unknown"]
    dtype: str = "object"
    shape: tuple[int, ...] = ()
    encoding: str = "none"
    lengths: tuple[int, ...] = ()
    is_optional: bool = False

    @property
    def key(self) -> str:
        """The feature's full name."""
        return "/".join(self.path)

    @property
    def inner_lengths(self) -> tuple[int, ...]:
        """The lengths of the sequences that are inside another, which a record lists again."""
        return self.lengths if self.path[0] == STEPS else self.lengths[1:]

    @property
    def values_key(self) -> str:
        """The key under which a record stores this feature's values."""
        return f"{self.key}/ragged_flat_values" if self.inner_lengths else self.key

    @property
    def is_readable(self) -> bool:
        return self.kind in ("array", "text", "image")


def leaves(node: Any, path: tuple[str, ...] = (), depth: int = 0) -> Iterator[Leaf]:
    """Yield the leaves under a node of features.json. `path` is the node's own path."""
    if depth > _MAX_DEPTH:
        raise MalformedError(f"the features are nested more than {_MAX_DEPTH} levels deep")
    kind, content = _kind_and_content(node)
    if path == (STEPS,):
        if kind != "sequence":
            return
        kind, content = _kind_and_content(content["feature"])
    if kind == "featuresDict":
        for name, member in content.items():
            yield from leaves(member, (*path, name), depth + 1)
    elif kind in ("tensor", "image"):
        yield _tensor_or_image(path, kind, content)
    elif kind == "classLabel":
        yield Leaf(path, "array", "int64")
    elif kind == "text":
        # TFDS does not write down whether a text is optional, but it never omits one of a step.
        yield Leaf(path, "text", is_optional=path[:1] != (STEPS,))
    elif kind == "sequence" and path and (length := int(content.get("length") or -1)) > 0:
        for leaf in leaves(content["feature"], path, depth + 1):
            yield leaf._replace(lengths=(length, *leaf.lengths))
    elif kind == "sequence":
        yield Leaf(path, "ragged")
    else:
        yield Leaf(path, "unknown")


def _kind_and_content(node: Any) -> tuple[str | None, Any]:
    """Return a node's kind, or None if that is unknown, and its details, in either file style."""
    if "content" in node:
        return _KEY_OF_CLASS.get(node["type"].rpartition(".")[2]), node["content"]
    if "featuresDict" in node:
        return "featuresDict", node["featuresDict"].get("features", {})
    for key in _KEY_OF_CLASS.values():
        if key in node:
            return key, node[key]
    return None, None


def _tensor_or_image(path: tuple[str, ...], kind: str, content: Any) -> Leaf:
    sizes = content.get("shape") or []
    if isinstance(sizes, dict):
        sizes = sizes.get("dimensions", [])
    shape = tuple(-1 if size is None else max(-1, int(size)) for size in sizes)
    if kind == "image":
        dtype = content.get("dtype") or "uint8"
        shape = shape or (-1, -1, 3)
        is_known = dtype in ("uint8", "uint16", "float32") and len(shape) in (2, 3)
        return Leaf(path, "image", dtype, shape) if is_known else Leaf(path, "unknown")
    dtype = content["dtype"]
    encoding = (content.get("encoding") or "none").lower()
    if min(shape, default=1) < 1:
        return Leaf(path, "ragged")
    is_optional = bool(content.get("optional"))
    if dtype in ("string", "str", "object"):
        return Leaf(path, "text", shape=shape, is_optional=is_optional)
    if dtype not in DTYPES or encoding not in ("none", "bytes", "zlib"):
        return Leaf(path, "unknown")
    return Leaf(path, "array", dtype, shape, encoding, is_optional=is_optional)
