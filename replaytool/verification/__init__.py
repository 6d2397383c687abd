"""Checking a store: its files against their checksums, and its values against the replays."""
