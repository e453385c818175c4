"""A container's limits on memory and on processor time, which Linux keeps in control groups."""

import re
from pathlib import Path, PurePosixPath

ROOT = Path("/")
V2 = ""  # version 1 has a tree of groups for each controller, and version 2 has one, with no name


def limits(controller: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for this process's group and each one above it that has any."""
    own_group = PurePosixPath("/")
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)$", read("proc/self/cgroup")):
        if controller in controllers.split(","):
            own_group = PurePosixPath(path)
    found = []
    for group in own_group, *own_group.parents:  # a container may see its own as the top one
        texts = [read(f"sys/fs/cgroup/{controller}/{group}/{file}") for file in files]
        words = " ".join(texts).split()
        if words and all(map(str.isdigit, words)):  # "max" and -1 mean no limit
            found.append(list(map(int, words)))
    return found


def read(file: str) -> str:
    """Each system has only some of these files, so one that cannot be read is empty."""
    try:
        return (ROOT / file).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
