"""Saving an episode as a PNG contact sheet, a GIF or an MP4 video, for `replaytool show -o`."""

from pathlib import Path

from replaytool.show.clip import clip_frames, write_clip
from replaytool.show.content import Content
from replaytool.show.sheet import contact_sheet
from replaytool.store import disk


def write(content: Content, steps: range, output: Path) -> None:
    """Write the picture or clip that the suffix of `output` asks for.

    It is written under a temporary name and then renamed, so a failure leaves no partial file.
    """
    draft = output.with_name(f".{output.name}.partial")
    suffix = output.suffix.lower()
    try:
        with disk.writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".png":
                contact_sheet(content, steps).save(draft, "PNG")
            else:
                write_clip(draft, clip_frames(content, steps), content.fps, gif=suffix == ".gif")
        disk.rename(draft, output)
    finally:
        if draft.exists():
            draft.unlink()
