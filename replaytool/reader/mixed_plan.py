"""Plans for the batches of a mix, which copy each source's samples into its share of an array.

As in `batch_plan`, small fields are put together for many batches at once. Any other field is read
straight into the batch's array, and only a vector that must be padded or cast is copied again.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.reader.batch_plan import PRELOAD_BYTES, SMALL_BYTES, BatchPlan, Read
from replaytool.reader.buffer_pool import BufferPool
from replaytool.reader.decoding import Decoding
from replaytool.schema import Kind


class MixedArrays:
    """The layout of one key's arrays, in which source n has the next `counts[n]` samples."""

    def __init__(self, kind: Kind, counts: list[int]) -> None:
        self.shape = kind.shape
        self.dtype = np.dtype(kind.stored_dtype)
        self.size = sum(counts)
        self.batch_bytes = self.size * kind.nbytes
        stops = np.cumsum(counts).tolist()
        self.shares = [slice(stop - count, stop) for count, stop in zip(counts, stops, strict=True)]
        self._rows = np.broadcast_to(0, self.size)  # only its shape matters
        self._buffers = BufferPool(self.shape, self.dtype)

    def allocate(self) -> Array:
        """Return an uninitialised array for one batch."""
        out = self._buffers.lend(self._rows)
        return np.empty((self.size, *self.shape), self.dtype) if out is None else out


class MixedRead:
    """A pending copy of one key from all the sources. A source that lacks the key has None.

    The methods are those of `Read`, except that `samples` must be exactly one batch.
    """

    def __init__(self, arrays: MixedArrays, parts: list[Array | Read | None]) -> None:
        self.arrays = arrays
        self.reads = [part for part in parts if isinstance(part, Read)]
        self._parts = list(zip(parts, arrays.shares, strict=True))

    @property
    def is_local(self) -> bool:
        return all(part.is_local for part in self.reads)

    def reads_for(self, samples: slice) -> Iterator[tuple[Read, slice]]:
        """Yield each source's pending read, with the samples that it contributes to this batch."""
        for part, share in self._parts:
            if isinstance(part, Read):
                yield part, self._own_samples(samples, share)

    def load(self, samples: slice, decoding: Decoding) -> Array:
        out = self.arrays.allocate()
        for part, share in self._parts:
            target = out[share]
            own = self._own_samples(samples, share)
            if not isinstance(part, Read):
                _place(None if part is None else part[own], target)
            elif self._fits(part):
                part.load(own, decoding, target)
            else:
                # Rows can only be read into contiguous memory of their own dtype.
                at_once = Decoding(1)
                values = part.load(own, at_once)
                at_once.finish()
                _place(values, target)
        return out

    def load_all(self, num_batches: int) -> Array:
        """Return the finished values of all the batches, end to end."""
        arrays = self.arrays
        out = np.empty((num_batches, arrays.size, *arrays.shape), arrays.dtype)
        for part, share in self._parts:
            values = part.load_all() if isinstance(part, Read) else part
            if values is not None:
                values = values.reshape(num_batches, -1, *values.shape[1:])
            _place(values, out[:, share])
        return out.reshape(-1, *arrays.shape)

    def prefetch(self, samples: slice) -> None:
        for part, own in self.reads_for(samples):
            part.prefetch(own)

    def warm(self) -> None:
        for part in self.reads:
            part.warm()

    def _fits(self, part: Read) -> bool:
        """Return whether a source's rows need neither padding nor a cast."""
        shape = part.rows.shape[1:] + part.column.array.row_shape
        return shape == self.arrays.shape and part.column.dtype == self.arrays.dtype

    def _own_samples(self, samples: slice, share: slice) -> slice:
        """Return which of a source's planned samples fill its share of this batch."""
        batch = samples.start // self.arrays.size
        count = share.stop - share.start
        return slice(batch * count, (batch + 1) * count)


def _place(values: Array | None, out: Array) -> None:
    """Copy values into `out`, with zeros after a shorter vector, or only zeros for None."""
    if values is not None and values.shape == out.shape:
        out[...] = values
        return
    out[...] = 0
    if values is not None:
        # NumPy would run one short loop for each vector, so each is copied as a single item.
        width = values.shape[-1]
        vector = np.dtype((np.void, width * out.itemsize))
        out[..., :width].view(vector)[...] = np.ascontiguousarray(values, out.dtype).view(vector)


class MixedPlan(BatchPlan):
    """A plan for `num_batches` batches of a mix, each of which also gets a copy of `constants`."""

    def __init__(
        self, reads: Mapping[str, MixedRead], num_batches: int, constants: Sample, threads: int
    ) -> None:
        parts: dict[str, Array | MixedRead] = dict(reads)
        bytes_left = PRELOAD_BYTES
        for key, read in reads.items():
            # The limits apply to each source, and count its padding too.
            share_bytes = read.arrays.batch_bytes // len(read.arrays.shares)
            is_small = share_bytes <= SMALL_BYTES and share_bytes * num_batches <= bytes_left
            is_resident = all(part.column.resident is not None for part in read.reads)
            if num_batches > 1 and is_small and is_resident:
                parts[key] = read.load_all(num_batches)
                bytes_left -= share_bytes * num_batches
        super().__init__(parts, threads)
        self._constants = constants.items()

    def load(self, samples: slice = slice(None)) -> Sample:
        batch = super().load(samples)
        for key, values in self._constants:
            batch[key] = values.copy()
        return batch
