"""`replaytool convert`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaytool import system
from replaytool.cli.output import print_notes, progress, say, shape_text, table, tell
from replaytool.errors import ArgumentError
from replaytool.reader.store import open_store
from replaytool.wording import counted, size_text

if TYPE_CHECKING:
    from replaytool.conversion.report import Estimate, Progress, Report

JOBS = click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Workers. [default: all cores]"
)


def _size(
    context: click.Context, option: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    from replaytool.conversion.request import parse_size

    try:
        return None if text is None else parse_size(text)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from error


def _format(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    from replaytool.sources.registry import all_formats

    if name is None:
        return None
    formats, unusable = all_formats()
    if name not in formats:
        for note in unusable:
            tell(f"Warning: {note.text}.", "yellow")
    return click.Choice(list(formats), case_sensitive=False).convert(name, option, context)


def _pairs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not NAME=VALUE.")
    pairs = dict(text.split("=", 1) for text in texts)
    if option.name == "map" and len(pairs) < len(set(texts)):
        raise click.BadParameter("A target is given twice. For several columns, write TARGET=a,b.")
    return pairs


def _names(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


FORMAT = click.option(
    "--format", metavar="NAME", callback=_format, help="Read this format. [default: detect it]"
)
OPTION = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_pairs,
    help="A switch of the format. Warnings name those that matter.",
)
MAP = click.option(
    "--map",
    multiple=True,
    metavar="TARGET=SOURCE",
    callback=_pairs,
    help="Say what an array is, as in observation=x,y. In a known format, rename a field.",
)
TIME_AXIS = click.option(
    "--time-axis",
    type=click.IntRange(0, 1),
    metavar="0|1",
    help="1 for arrays of (episode, time, ...), 0 for (time, environment, ...).",
)


@click.command()
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.argument("output", metavar="OUT.zarr", type=click.Path(path_type=Path))
@JOBS
@click.option("--include", multiple=True, metavar="GLOB", help="Only episodes whose id fits.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="No episodes whose id fits.")
@click.option(
    "--fields",
    multiple=True,
    metavar="NAME",
    callback=_names,
    help="Only these, and all under them.",
)
@click.option(
    "--resize", metavar="HxW", callback=_size, help="Resize images, like OpenCV's linear filter."
)
@click.option(
    "--codec",
    multiple=True,
    metavar="[FIELD=]CODEC",
    help="raw, zstd, or for cameras jpeg or jpeg:QUALITY. [default: raw]",
)
@click.option("--compress", is_flag=True, help="The same as --codec zstd.")
@click.option(
    "--compress-field",
    multiple=True,
    metavar="NAME",
    callback=_names,
    help="The same as --codec NAME=zstd.",
)
@FORMAT
@OPTION
@MAP
@TIME_AXIS
@click.option(
    "--dtype",
    multiple=True,
    metavar="FIELD=DTYPE",
    callback=_pairs,
    help="Store it so. No value may wrap or overflow.",
)
@click.option("--skip-bad", is_flag=True, help="Leave out bad replays, and list them.")
@click.option("--overwrite", is_flag=True, help="Replace the store at OUT.zarr.")
@click.option("--append", is_flag=True, help="Add the episodes that OUT.zarr lacks.")
@click.option("--dry-run", is_flag=True, help="Read and report everything; write nothing.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--policy", metavar="ID", help="Only the agents of this policy.")
@click.option(
    "--split-on",
    type=click.Choice(["auto", "both", "terminals", "timeouts", "none"]),
    default="auto",
    help="In flat files, the flags that end an episode.",
)
@click.option(
    "--max-episode-steps",
    type=click.IntRange(1),
    metavar="N",
    help="In flat files, the time limit.",
)
@click.option(
    "--cursor",
    type=click.Path(exists=True, dir_okay=False),
    metavar="PNG",
    help="Draw this cursor in a game's menus.",
)
def convert(
    sources: tuple[Path, ...],
    output: Path,
    jobs: int | None,
    compress: bool,
    compress_field: list[str],
    **options: Any,
) -> None:
    """Convert replays into a store.

    A SOURCE is a folder, a .tar or .zip archive, a file, or another store. If a run is
    interrupted, the same command carries on from where it stopped.
    """
    if options["overwrite"] and options["append"]:
        raise click.UsageError("--overwrite and --append exclude each other.")
    options |= {name: options[name] or None for name in ("include", "fields")}
    sources = tuple(path for source in sources for path in system.expanded(source))
    run_conversion(sources, output, jobs, compress=compress_field or compress, **options)


def run_conversion(
    sources: tuple[Path, ...], output: Path, jobs: int | None, **options: Any
) -> None:
    from replaytool.conversion.run import convert as convert_replays

    began = time.monotonic()
    doing = "Rehearsing" if options.get("dry_run") else "Converting"
    first: list[int] = []  # steps that a resumed run starts from do not count towards its rate
    warned: set[str] = set()

    def announce(size: "Estimate") -> None:
        stored = size_text(size.compressed_bytes or size.raw_bytes)
        tell(f"{doing} about {counted(size.num_steps, 'step')}, into about {stored}.")

    def warn(warning: str) -> None:
        if warning not in warned:
            tell(f"Warning: {warning}", "yellow")
        warned.add(warning)

    with progress() as update:

        def advance(now: "Progress") -> None:
            if not first:
                first.append(now.steps)
            rate = (now.steps - first[0]) / (time.monotonic() - began)
            update(doing, now.fraction, f"{now.steps:,} steps, {rate:,.0f}/s")

        report = convert_replays(
            sources,
            output,
            jobs=jobs or system.usable_cores(),
            on_estimate=announce,
            on_progress=advance,
            on_advice=warn,
            **options,
        )
    if options.get("dry_run"):
        _print_plan(report, output)
    else:
        _print_result(report, output, time.monotonic() - began)
    if report.already_present:
        say(f"Already in the store, so not added: {counted(report.already_present, 'episode')}.")
    print_notes(report.notes, report.skipped)
    for warning in report.warnings:
        warn(warning)


def _counts(report: "Report") -> str:
    return f"{counted(report.num_episodes, 'episode')} and {counted(report.num_steps, 'step')}"


def _print_plan(report: "Report", output: Path) -> None:
    say(f"Would write {_counts(report)} to {output}. Format: {', '.join(report.formats)}.")
    if size := report.estimate:
        rows = [
            (name, shape_text(kind.shape), kind.dtype, size_text(kind.nbytes * size.num_steps))
            for name, kind in size.fields.items()
        ]
        table(("Field", "Shape", "Dtype", "Size"), rows, right=[3])
        sizes = {name: size_text(nbytes) for name, nbytes in report.codec_bytes.items()}
        say(f"Expected size: {sizes.pop('chosen')}.")
        if len(sizes) > 1:
            each = ", ".join(f"{name} {text}" for name, text in sizes.items())
            say(f"With each --codec, judging by a sample: {each}.")


def _print_result(report: "Report", output: Path, seconds: float) -> None:
    store = open_store(output)
    size = size_text(store.summary()["disk_bytes"])
    formats = ", ".join(report.formats)
    say(f"Wrote {_counts(report)} to {output} in {seconds:.1f} s. Format: {formats}.", "green")
    episodes, fields = counted(store.num_episodes, "episode"), counted(len(store.fields), "field")
    say(f"The store has {episodes} and {fields}, in {size}.")
    if report.resumed_episodes:
        say(f"Resumed: an earlier run had done {counted(report.resumed_episodes, 'episode')}.")
