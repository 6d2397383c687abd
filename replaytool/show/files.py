"""Saving a picture of an episode, whole or not at all."""

from pathlib import Path

from replaytool.show.clip import clip_frames, write_clip
from replaytool.show.content import Content
from replaytool.show.sheet import contact_sheet
from replaytool.store import disk


def write(content: Content, steps: range, output: Path) -> None:
    draft, suffix = output.with_name(f".{output.name}.partial"), output.suffix.lower()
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
