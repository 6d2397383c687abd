"""What a process holds, and how a user stops it."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

WINDOWS = sys.platform == "win32"  # not from `helpers`, which would load all of replaytool


def kilobytes(key):
    """Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def held():
    """Linux only."""
    gc.collect()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "children": children(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count(".zarr/"),
    }


def children(pid=None):
    """Those that run Python. Windows adds one for a console."""
    found = psutil.Process(pid).children()
    return [each.pid for each in found if not WINDOWS or "python" in each.cmdline()[0].lower()]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_a_terminal(command):
    """Start a command that `press_ctrl_c` reaches, and the tests do not share that with."""
    if WINDOWS:
        options = {"creationflags": subprocess.CREATE_NO_WINDOW}
    else:  # a shell's background jobs ignore SIGINT, and pass that on
        options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        options["process_group"] = 0
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def press_ctrl_c(process):
    """As the terminal does it, to the command's children too."""
    if not WINDOWS:
        os.killpg(process.pid, signal.SIGINT)
        return
    code = f"""import ctypes
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole({process.pid}) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)"""
    subprocess.run([sys.executable, "-c", code], check=True)
