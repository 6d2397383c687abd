"""`BatchDataset`, which lets the workers of a PyTorch DataLoader load and transform batches.

replaytool starts no workers of its own, so this is how decoding overlaps a training step. This
module needs PyTorch.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from replaytool.compat.shared_tensors import OutgoingBatch
from replaytool.errors import ArgumentTypeError
from replaytool.fields import Sample
from replaytool.reader.passes import BatchIterable
from replaytool.reader.shared_passes import SharedPasses


class BatchDataset(IterableDataset[Any]):
    """A dataset of whole batches, which come in the same order for any number of workers.

    For example:

        dataset = BatchDataset(store.sequences(16).batches(32))
        for batch in DataLoader(dataset, batch_size=None, num_workers=4):
            ...

    Pass `batch_size=None`, because each item is already a batch. The workers take the batches in
    turn, and each loads only its own.

    The first loop starts at the current position of `batches`. Each later loop advances by their
    `epochs`, or by one epoch if they never end, even if the previous loop was left early. Calling
    `set_epoch` or `load_state_dict` on `batches` applies to the next loop here too. But a loop does
    not advance `batches` itself, so to save a checkpoint, use torchdata's `StatefulDataLoader` and
    its `state_dict`.

    Args:
        batches: What `batches(...)` of sequences, transitions or a mix returned, or
            `store.lanes(...)`. Ranks, weights and goals are their options.
        transform: A function that runs in the worker. It gets each batch as a dict of writable
            NumPy arrays, and returns what to yield. Under spawn, it must pickle.

    Raises:
        ReplayError: If `batches` is anything else, or if `transform` cannot be called. It is also
            a `TypeError`.
    """

    def __init__(
        self, batches: BatchIterable, transform: Callable[[Sample], Any] | None = None
    ) -> None:
        if not isinstance(batches, BatchIterable):
            raise ArgumentTypeError(
                f"BatchDataset needs batches or lanes, but was given {type(batches).__name__}",
                remedy="Pass what .batches(batch_size) or store.lanes(...) returns",
            )
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(
                f"transform must be a function, but is of type {type(transform).__name__}",
                remedy="Pass a function that takes a batch and returns the new one",
            )
        self._passes = SharedPasses(batches)
        self._transform = transform

    def __iter__(self) -> Iterator[Any]:
        """Start a loop, and return this worker's batches, or all of them outside a worker."""
        worker = get_worker_info()
        if worker is None:
            return self._passes.join(0, 0, 1, self._transform)
        # PyTorch draws one seed when it starts a loader's workers, and adds each one's number.
        launch = worker.seed - worker.id
        return self._passes.join(launch, worker.id, worker.num_workers, self._prepare_to_send)

    def _prepare_to_send(self, batch: Sample) -> Any:
        result = batch if self._transform is None else self._transform(batch)
        return OutgoingBatch(result) if type(result) is dict else result

    def __len__(self) -> int:
        """Return the number of batches in a whole loop.

        Raises:
            ReplayError: If the batches never end. It is also a `TypeError`.
        """
        return len(self._passes.batches)

    def __bool__(self) -> bool:
        return True  # otherwise Python would call `__len__`, which can raise

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, in persistent workers too.

        This is optional, because each loop starts a new epoch. Call it before the loop starts.

        Args:
            epoch: The epoch's number, from 0. Together with the seed, it decides the order.

        Raises:
            ReplayError: If `epoch` is negative, or is not an integer.
        """
        self._passes.set_epoch(epoch)
