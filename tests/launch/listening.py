"""A rank's function that finds where its job listens."""

import os
from contextlib import suppress
from pathlib import Path


def addresses(group):
    """Return the addresses, in /proc's notation, on which this process and its parent listen."""
    group.barrier()
    files = set()
    for path in (
        p for pid in (os.getpid(), os.getppid()) for p in Path(f"/proc/{pid}/fd").iterdir()
    ):
        with suppress(OSError):
            files.add(os.readlink(path))
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files}
