"""A disk that is small enough to fill."""

import os
import subprocess
from contextlib import contextmanager, suppress


@contextmanager
def small_disk(folder, size):
    """Mount a disk of `size` bytes on `folder`, and yield whether the machine allowed that."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    try:
        is_mounted = not subprocess.run(command, capture_output=True).returncode
    except OSError:
        is_mounted = False
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "-l", folder], check=True)


def fill(folder):
    """Use up the free space as another program would, and return the file that holds it."""
    path = os.path.join(folder, "filler")
    with open(path, "ab", buffering=0) as file, suppress(OSError):
        for _ in range(1 << 12):
            file.write(bytes(1 << 16))
    return path
