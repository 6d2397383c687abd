"""Run the named sections, or all. Each gets a fresh process and an empty scratch folder."""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

SECTIONS = (
    *("training", "reading", "sampling", "scale", "growth"),
    *("video", "cameras", "frameworks", "datasets", "files", "buffer"),
)


def main(names: list[str]) -> int:
    if unknown := set(names) - set(SECTIONS):
        print(f"Unknown sections: {', '.join(unknown)}. Choose from: {', '.join(SECTIONS)}.")
        return 2
    if len(names) != 1:
        commands = [[sys.executable, "-m", "benchmarks", name] for name in names or SECTIONS]
        return max(subprocess.call(command) for command in commands)
    print(
        f"\n### {names[0].capitalize()}\n\n| What | Measured | Target | Detail |\n|---|--:|---|---|"
    )
    with tempfile.TemporaryDirectory(prefix="replaytool-benchmark-") as folder:
        import_module(f"benchmarks.{names[0]}").run(Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
