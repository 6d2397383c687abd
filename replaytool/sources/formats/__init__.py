"""The built-in formats, with one module or package for each library that writes replays."""
