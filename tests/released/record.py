"""Record what the installed replaytool writes and offers, so that others can be held to it.

    PYTHONPATH=tests python -m released.record NEW_FOLDER

`test_released.py` checks the result. Each installed trainer's drop-ins are recorded too.
"""

import json
import sys
from pathlib import Path

from released import buffers, interface, sequences, training


def record(folder):
    folder.mkdir(parents=True)
    facts = sequences.record(folder) | interface.record()
    facts |= {"training": training.record(folder), "buffers": buffers.record(folder)}
    (folder / "facts.json").write_text(json.dumps(facts, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
