"""The faces that other tools expect: MineRL's data API, and recorders."""
