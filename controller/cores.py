"""How many cores this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(system: Path = Path("/sys"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Physical cores that it may run on, within the CPU quota of its container or service."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    try:
        topology = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({(system / topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        cores = len(cpus)
    return max(1, min([cores, *_quotas(system / "fs/cgroup", membership)]))


def core_shares(count: int) -> list[int]:
    """The usable cores, split as evenly as they go. The first get any odd ones, and each at least one."""
    each, odd = divmod(usable_cores(), count)
    return [max(1, each + (index < odd)) for index in range(count)]


def _quotas(mount: Path, membership: Path) -> Iterator[int]:
    """In whole cores. A cgroup is bound by those above it too."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        version_2 = [mount / group / "cpu.max"]
        version_1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota_us, period_us = (int(word) for file in files for word in file.read_text().split())
                if quota_us > 0:
                    yield quota_us // period_us
