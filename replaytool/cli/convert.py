"""The `replaytool convert` command: its flags, its progress bar and its summary.

The work is done by `replaytool.convert`. The flags that `inspect` and `verify` share with this
command are defined here too, and `demo` calls `run_conversion`.
"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaytool import system
from replaytool.cli.locations import STORAGE_OPTION, LocalPath, PathOrUrl, expanded
from replaytool.cli.output import (
    print_notes,
    print_skipped,
    progress,
    say,
    shape_text,
    table,
    tell,
    warn,
)
from replaytool.errors import ArgumentError
from replaytool.reader.store import open_store
from replaytool.urls import Location
from replaytool.wording import counted, size_text

if TYPE_CHECKING:
    from replaytool.conversion.report import Estimate, Progress, Report

# The printed summary stays within these limits. The store's history has every note in full.
_MAX_NOTES = 8
_MAX_NOTE_CHARACTERS = 400

JOBS = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="The number of worker processes. [default: all cores]",
)


def _check_image_edits(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Check the values of `--crop` or `--resize`, and return None if there are none."""
    from replaytool.conversion.edits.arguments import parse_crops, parse_sizes

    parse = parse_crops if option.name == "crop" else parse_sizes
    try:
        for text in texts:
            parse(text)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from error
    return texts or None


def _parse_format(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """Check the value of `--format` against the built-in and installed formats."""
    from replaytool.sources.registry import all_formats

    if name is None:
        return None
    formats, unusable = all_formats()
    if name not in formats:
        # The name may belong to a plug-in that failed to load.
        for note in unusable:
            warn(note.sentence())
    return click.Choice(list(formats), case_sensitive=False).convert(name, option, context)


def parse_pairs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    """Parse the NAME=VALUE values of a repeatable flag into a dict."""
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} has no '='. Write it as {option.metavar}.")
    pairs = dict(text.split("=", 1) for text in texts)
    if option.name == "map" and len(pairs) < len(set(texts)):
        raise click.BadParameter(
            "The same target is given twice. To join several columns, write TARGET=a,b."
        )
    return pairs


def _parse_names(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[str]:
    """Parse the values of a repeatable flag, each of which may be a comma-separated list."""
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


FORMAT = click.option(
    "--format",
    metavar="NAME",
    callback=_parse_format,
    help="Read the source as this format. [default: detect it]",
)
OPTION = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_pairs,
    help="Set an option that belongs to the source's format. A warning names the option "
    "when you may need one. Repeatable.",
)
MAP = click.option(
    "--map",
    multiple=True,
    metavar="TARGET=SOURCE",
    callback=parse_pairs,
    help="Say what an array is, as in observation=x,y. For a library's format or a store, "
    "rename a field, as in NEW=OLD. Repeatable.",
)
TIME_AXIS = click.option(
    "--time-axis",
    type=click.IntRange(0, 1),
    metavar="0|1",
    help="0 if arrays are shaped (time, environment, ...), or 1 if they are shaped "
    "(episode, time, ...). [default: detect it]",
)
POLICY = click.option(
    "--policy", metavar="ID", help="For RLlib data, keep only the agents that use this policy."
)
SPLIT_ON = click.option(
    "--split-on",
    type=click.Choice(["auto", "both", "terminals", "timeouts", "none"]),
    default="auto",
    help="For D4RL and other flat arrays of steps, the flags that end an episode. [default: auto]",
)
MAX_EPISODE_STEPS = click.option(
    "--max-episode-steps",
    type=click.IntRange(1),
    metavar="N",
    help="The environment's time limit, for flat arrays of steps that have no timeouts.",
)
RECIPE = click.option(
    "--recipe",
    type=LocalPath(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Read your own files as this recipe says, and guess nothing. "
    "`replaytool inspect --save-recipe` writes one to start from.",
)
OBSERVATION_AFTER_ACTION = click.option(
    "--observation-after-action",
    is_flag=True,
    help="Each row's observation is the result of that row's action, and not what it was chosen "
    "from.",
)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PathOrUrl())
@click.argument("output", metavar="OUT.zarr", type=PathOrUrl())
@JOBS
@click.option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Convert only the episodes whose id matches. Repeatable.",
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Leave out the episodes whose id matches. Repeatable.",
)
@click.option(
    "--fields",
    multiple=True,
    metavar="NAME",
    callback=_parse_names,
    help="Keep only these fields, or groups of fields. Repeatable, or separated by commas.",
)
@click.option(
    "--resize",
    multiple=True,
    metavar="[FIELD=]HxW",
    callback=_check_image_edits,
    help="Resize one field, or every image, to this height and width, with bilinear "
    "interpolation. Repeatable.",
)
@click.option(
    "--crop",
    multiple=True,
    metavar="[FIELD=]ROWS,COLUMNS",
    callback=_check_image_edits,
    help="Keep this part of one field, or of every image, as in 0:480,80:560. It comes before "
    "any resizing. Repeatable.",
)
@click.option(
    "--every",
    type=click.IntRange(1),
    metavar="N",
    help="Keep one step in N, and divide the frame rate. Rewards are summed, but actions are not.",
)
@click.option(
    "--trim-idle/--no-trim-idle",
    default=None,
    help="Drop the still steps at each episode's start and end. [default: no, unless the store "
    "that is appended to was trimmed]",
)
@click.option(
    "--codec",
    multiple=True,
    metavar="[FIELD=]CODEC",
    help="How to store fields: raw, zstd (lossless), or for camera images jpeg or video "
    "(lossy), which take a quality as in jpeg:85. Repeatable. [default: raw]",
)
@click.option("--compress", is_flag=True, help="The same as --codec zstd.")
@click.option(
    "--compress-field",
    multiple=True,
    metavar="NAME",
    callback=_parse_names,
    help="The same as --codec NAME=zstd.",
)
@FORMAT
@OPTION
@MAP
@TIME_AXIS
@RECIPE
@OBSERVATION_AFTER_ACTION
@click.option(
    "--dtype",
    multiple=True,
    metavar="FIELD=DTYPE",
    callback=parse_pairs,
    help="Store a field as this dtype. Floats may be rounded, but any other change of a "
    "value is an error. Repeatable.",
)
@click.option(
    "--skip-bad",
    is_flag=True,
    help="Skip unreadable files and invalid episodes, and list them, instead of stopping.",
)
@click.option("--overwrite", is_flag=True, help="Replace the store at OUT.zarr.")
@click.option("--append", is_flag=True, help="Add the episodes that OUT.zarr does not have yet.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Read everything and report the result and its size, but write nothing.",
)
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask cluster whose scheduler has this address.",
)
@POLICY
@SPLIT_ON
@MAX_EPISODE_STEPS
@click.option(
    "--cursor",
    type=LocalPath(exists=True, dir_okay=False),
    metavar="PNG",
    help="For VPT recordings, draw this cursor image on frames that show a menu.",
)
@STORAGE_OPTION
def convert(
    sources: tuple[Location, ...],
    output: Location,
    jobs: int | None,
    compress: bool,
    compress_field: list[str],
    **options: Any,
) -> None:
    """Convert recorded episodes into a store.

    A SOURCE is a folder, a .tar or .zip archive, a file, or another store. It and the output can
    be URLs, such as s3://bucket/name. If a run is interrupted, the same command continues from
    where it stopped.
    """
    if options["overwrite"] and options["append"]:
        raise click.UsageError("--overwrite and --append cannot be used together. Choose one.")
    # For a flag that was not given, click has an empty list, where the library expects None.
    for name in ("include", "fields"):
        options[name] = options[name] or None
    run_conversion(
        tuple(expanded(sources)), output, jobs, compress=compress_field or compress, **options
    )


def run_conversion(
    sources: tuple[Location, ...], output: Location, jobs: int | None, **options: Any
) -> None:
    """Call `replaytool.convert` with a progress bar, and print its summary and warnings."""
    from replaytool.conversion.run import convert as convert_replays

    start_time = time.monotonic()
    is_dry_run = bool(options.get("dry_run"))
    label = "Checking" if is_dry_run else "Converting"
    initial_steps: int | None = None
    printed_warnings: set[str] = set()

    def announce(size: "Estimate") -> None:
        stored = size_text(size.compressed_bytes or size.raw_bytes)
        tell(f"{label} about {counted(size.num_steps, 'step')}, which will take about {stored}.")

    def warn_once(warning: str) -> None:
        # The size warning arrives early through `on_advice`, and again in the report.
        if warning not in printed_warnings:
            warn(warning)
        printed_warnings.add(warning)

    with progress() as update:

        def advance(now: "Progress") -> None:
            nonlocal initial_steps
            # The steps that a resumed run starts with do not count towards its speed.
            if initial_steps is None:
                initial_steps = now.steps
            rate = (now.steps - initial_steps) / (time.monotonic() - start_time)
            update(label, now.fraction, f"{now.steps:,} steps, {rate:,.0f}/s")

        report = convert_replays(
            sources,
            output,
            jobs=jobs or system.usable_cores(),
            on_estimate=announce,
            on_progress=advance,
            on_advice=warn_once,
            on_upload=lambda fraction: update("Uploading", fraction, ""),
            **options,
        )
    if is_dry_run:
        _print_dry_run(report, output)
    else:
        _print_result(report, output, time.monotonic() - start_time)
    _print_report_notes(report, is_dry_run)
    for warning in report.warnings:
        warn_once(warning)


def _print_report_notes(report: "Report", is_dry_run: bool) -> None:
    """Print a report's notes and skipped items, briefly if `stats` can show the rest."""
    from replaytool.conversion.report import already_present_note

    if report.already_present:
        say(already_present_note(report.already_present).sentence())
    notes = [message.text for message in report.messages if not (message.warning or message.detail)]
    # A conversion that writes nothing leaves no log entry for `stats` to show.
    is_logged = report.num_episodes > 0 and not is_dry_run
    if is_dry_run:
        shown = report.notes
    elif is_logged:
        shown = [_shortened(note) for note in notes[:_MAX_NOTES]]
    else:
        shown = notes
    print_notes(shown)
    print_skipped(report.skipped, is_logged)
    if is_logged and shown != notes:
        command = system.command_line(["replaytool", "stats", str(report.output)])
        say(f"  Some notes were shortened or left out. `{command}` shows the rest.")


def _shortened(note: str) -> str:
    if len(note) <= _MAX_NOTE_CHARACTERS:
        return note
    return f"{note[:_MAX_NOTE_CHARACTERS].rstrip()} ..."


def _counts(report: "Report") -> str:
    return f"{counted(report.num_episodes, 'episode')} and {counted(report.num_steps, 'step')}"


def _print_dry_run(report: "Report", output: Location) -> None:
    """Print what a conversion would write: its counts, its fields and its size."""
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
            by_codec = ", ".join(f"{name} {text}" for name, text in sizes.items())
            say(f"With each --codec, estimated from a sample: {by_codec}.")


def _print_result(report: "Report", output: Location, seconds: float) -> None:
    """Print what a conversion wrote, and the totals of the store."""
    store = open_store(report.output)
    size = size_text(store.summary()["disk_bytes"])
    formats = ", ".join(report.formats)
    say(f"Wrote {_counts(report)} to {output} in {seconds:.1f} s. Format: {formats}.", "green")
    episodes = counted(store.num_episodes, "episode")
    fields = counted(len(store.fields), "field")
    say(f"The store has {episodes} and {fields}, and takes {size}.")
    if report.resumed_episodes:
        resumed = counted(report.resumed_episodes, "episode")
        say(f"Resumed an interrupted run, which had already read {resumed}.")
