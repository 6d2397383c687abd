"""The built-in formats, with one module or package for each library that writes replays.

Each one defines a `Format`, whose parts are documented in `sources.base`. Its `find` recognises
files, and yields a `Task` for each piece of work. A task's `read` then yields events: `Steps` and
`End` carry the episodes, and a `Note` is a line for the user's summary.
"""
