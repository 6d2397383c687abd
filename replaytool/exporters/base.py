"""What the exporters share: their interfaces, and an episode prepared for export."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from replaytool.errors import ReplayError
from replaytool.fields import Array, Sample, is_observation
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import rows_per_block


class Exporter(NamedTuple):
    """A format that `export` writes as one file.

    Attributes:
        suffix: The extension of its files, with the dot.
        write: A function that writes a store to a binary stream. It yields the number of steps of
            each episode that it has written, and notes for the summary.
    """

    suffix: str
    write: Callable[[Store, IO[bytes]], Iterator[int | Note]]


class FolderRequest(NamedTuple):
    """What a `FolderExporter` is asked to write.

    Attributes:
        store: The episodes to write.
        folder: The temporary folder to create and fill.
        final_folder: The path that the folder gets once it is complete.
        options: The format's options that the user gave, which are among those that it allows.
        jobs: The most cores to use.
    """

    store: Store
    folder: Path
    final_folder: Path
    options: Mapping[str, str]
    jobs: int


class FolderExporter(NamedTuple):
    """A format that `export` writes as a folder.

    Attributes:
        options: Each `--option` that it takes, with its allowed values. An empty list allows any.
        write: A function that writes the folder, and yields what `Exporter.write` does.
    """

    options: Mapping[str, Sequence[str]]
    write: Callable[[FolderRequest], Generator[int | Note, None, None]]


def valid_id(episode: Episode) -> str:
    """Return an episode's id as valid Unicode, which one from a file's name need not be."""
    return episode.id.encode(errors="backslashreplace").decode()


def check_single_reward(store: Store, trainer: str) -> None:
    """Raise an error if the store has a reward with more than one value for each step."""
    if "reward" in store.fields and store.fields["reward"].shape not in ((), (1,)):
        raise ReplayError(
            f"{store.path}: 'reward' has the shape {store.fields['reward'].shape} in each step, "
            f"but {trainer} takes a single number",
            remedy="Add a single reward in Python, as in add_field(path, 'info/total', lambda "
            "episode: episode['reward'].sum(1)). Then run `replaytool convert STORE NEW --map "
            "reward=info/total --map info/rewards=reward`, and export NEW",
        )


class ExportEpisode:
    """An episode adapted for trainers, which need an ending and an observation after each action.

    An unfinished episode counts as truncated. If there is no final observation (the one after the
    last action), a terminated episode repeats its last observation, which no trainer bootstraps
    from. Any other episode loses its last step, whose observation becomes the final one.

    Attributes:
        episode: The episode in the store.
        length: The number of steps to write. If it is 0, the episode is left out.
    """

    def __init__(self, store: Store, episode: Episode) -> None:
        self.episode = episode
        self._index = index_of(store)
        self._fields = store.fields
        self._final = episode.final_observation
        self.length = len(episode)
        if self._final is None and not episode.terminated:
            self.length -= 1

    def notes(self) -> Iterator[Note]:
        """Yield a note for each way in which the episode is changed."""
        episode = self.episode
        if not self.length:
            advice = "To export such episodes, record their final observations"
            yield Note.counted(
                "export-episodes-left-out",
                1,
                f"episode was left out, because its only step has no next observation. {advice}",
                "episodes were left out, because their only step has no next observation. "
                f"{advice}",
                warning=True,
            )
            return
        if not episode.terminated and not episode.truncated:
            yield Note.counted(
                "export-unfinished-as-truncated",
                1,
                "unfinished episode was written as truncated",
                "unfinished episodes were written as truncated",
            )
        if self.length < len(episode):
            yield Note.counted(
                "export-last-step-dropped",
                1,
                "episode lost its last step, because that step has no next observation",
                "episodes lost their last step, because that step has no next observation",
            )
        if self._final is None and episode.terminated:
            yield Note.counted(
                "export-last-observation-repeated",
                1,
                "terminated episode has no final observation, so its last one was repeated",
                "terminated episodes have no final observation, so their last one was repeated",
            )

    def rows(self, name: str, start: int, stop: int) -> Array:
        """Return one field's values for steps `start` to `stop` of the episode."""
        return self._index.rows(self.episode.index, name, start, stop)

    def blocks(self, names: list[str]) -> Iterator[Sample]:
        """Yield these fields for all the steps to write, a few megabytes at a time."""
        columns = self._index.snapshot.steps
        size = rows_per_block(sum(columns[name].array.row_bytes for name in names))
        for start in range(0, self.length, size):
            yield {name: self.rows(name, start, min(start + size, self.length)) for name in names}

    def files(self, name: str) -> Iterator[bytes]:
        """Yield the file of each frame of a JPEG field, and then that of a final observation."""
        snapshot = self._index.snapshot
        first = int(self._index.starts[self.episode.index])
        for row in range(first, first + self.length):
            yield from snapshot.steps[name].files(row, row + 1)
        if is_observation(name) and self._final is None:
            last = first + len(self.episode) - 1
            yield from snapshot.steps[name].files(last, last + 1)
        elif is_observation(name):
            number = int(self._index.numbers[self.episode.index])
            yield from snapshot.finals[name].files(number, number + 1)

    @property
    def final(self) -> Sample:
        """The observation to write after the last step, by field."""
        last = len(self.episode) - 1
        names = filter(is_observation, self._fields)
        return self._final or {name: self.rows(name, last, last + 1)[0, ...] for name in names}
