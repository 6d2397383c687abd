"""A replay memory on disk: `layout` and `segments` are its files, and `ring` its rows."""
