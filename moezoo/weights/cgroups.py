"""The memory limits that a container or a scheduler puts on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By the type of the file system: the file with the limit, and the statistics of memory that cannot be reclaimed.
_VERSIONS = {
    "cgroup2": ("memory.max", ("anon", "shmem")),
    "cgroup": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def cgroup_headroom(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Yields the bytes left under each limit, from the process's own cgroup up through all of its ancestors."""
    for folder, version in _folders(process):
        limit, held = _VERSIONS[version]
        with suppress(OSError, ValueError):  # a level may have no memory controller, or the limit "max"
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, int((folder / limit).read_text()) - sum(int(statistics.get(key, 0)) for key in held))


def _folders(process: Path) -> Iterator[tuple[Path, str]]:
    try:
        memberships, mounts = ((process / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    own = {
        "cgroup" if controllers else "cgroup2": Path(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines())
        if not controllers or "memory" in controllers.split(",")
    }
    for mount, _, system in (line.partition(" - ") for line in mounts.splitlines()):
        if (version := system.partition(" ")[0]) in own:
            root, place = mount.split()[3:5]  # a container may mount its own cgroup, and not the whole tree
            below = own[version].relative_to(root) if own[version].is_relative_to(root) else Path()
            yield from ((place / level, version) for level in (below, *below.parents))
