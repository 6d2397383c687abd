"""Editing episodes while they are converted. docs/editing.md has the rules.

`arguments` checks what the user asked for. `transforms` then passes each task's events through
these modules, in order:

- `text` replaces texts, for `relabel`.
- `cutting` holds an episode until it ends, and keeps the steps that `steps` and `idle` choose.
- `thinning` keeps one step in several, for `--every`.
- `framing` crops and resizes images.

`stream` has what they share, and `summary` words the notes on what they did.
"""
