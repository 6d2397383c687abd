"""Run the named sections, or all. Each gets a fresh process and an empty scratch folder."""

import os
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

SECTIONS = (
    *("training", "reading", "sampling", "scale", "growth"),
    *("video", "cameras", "lerobot", "frameworks", "datasets", "files", "buffer", "remote"),
)
BESIDE_LEROBOT = [["lerobot"]]


def main(names: list[str]) -> int:
    if unknown := set(names) - set(SECTIONS):
        print(f"Unknown sections: {', '.join(unknown)}. Choose from: {', '.join(SECTIONS)}.")
        return 2
    if names in BESIDE_LEROBOT and not find_spec("lerobot"):
        python = os.environ["REPLAYTOOL_LEROBOT"]
        return subprocess.call([python, "-m", "benchmarks", *names])
    if len(names) != 1:
        commands = [[sys.executable, "-m", "benchmarks", name] for name in names or SECTIONS]
        return max(subprocess.call(command) for command in commands)
    print(
        f"\n### {names[0].capitalize()}\n\n| What | Measured | Target | Detail |\n|---|--:|---|---|"
    )
    os.environ["HF_HUB_OFFLINE"] = "1"  # or LeRobot looks for missing files on the Hub
    with tempfile.TemporaryDirectory(prefix="replaytool-benchmark-") as folder:
        import_module(f"benchmarks.{names[0]}").run(Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
