"""CPU topology, CPU quotas, and the CPU time of the machine and of this process tree."""

import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

import psutil


class MachineCpuTime(NamedTuple):
    """CPU time since boot, summed over all logical CPUs."""

    busy_seconds: float
    total_seconds: float
    stolen_seconds: float


class ThreadCpuTime(NamedTuple):
    """Scheduler statistics of one thread."""

    running_seconds: float
    waiting_seconds: float  # runnable, but not scheduled


class UtilizationMonitor:
    """Tracks the busy fraction of all logical CPUs."""

    def __init__(self) -> None:
        self._previous = read_machine_cpu_time()
        self._utilization = 1 / count_logical_cpus()  # the calling thread, until enough 10 ms ticks have elapsed

    def read(self) -> float:
        """Return the utilization since the previous call, from 0 to 1."""
        current = read_machine_cpu_time()
        total_seconds = current.total_seconds - self._previous.total_seconds
        if total_seconds > 0.015 * count_logical_cpus():
            self._utilization = min(max((current.busy_seconds - self._previous.busy_seconds) / total_seconds, 0), 1)
            self._previous = current
        return self._utilization


def get_cpu_model() -> str:
    """Return the CPU's model name."""
    return dict(_read_cpuinfo()).get("model name") or platform.processor() or platform.machine()


def is_virtual_machine() -> bool:
    """Return whether the CPU reports a hypervisor."""
    return "hypervisor" in dict(_read_cpuinfo()).get("flags", "").split()


def count_sockets() -> int:
    """Return the number of CPU packages."""
    return len({value for key, value in _read_cpuinfo() if key == "physical id"}) or 1


def count_logical_cpus() -> int:
    """Return the machine's number of hardware threads."""
    return psutil.cpu_count() or 1


def count_physical_cores() -> int:
    """Return the machine's number of physical cores."""
    return psutil.cpu_count(logical=False) or count_logical_cpus()


def count_usable_cpus() -> int:
    """Return the number of logical CPUs in this process's affinity mask."""
    return os.process_cpu_count() or 1


def count_usable_cores() -> int:
    """Return the number of physical cores within this process's affinity mask and its cgroup CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return count_physical_cores()
    paths = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)]
    core_count = len({path.read_text() if path.exists() else path for path in paths})
    return max(1, int(min([core_count, *_read_cpu_quotas()])))


def read_suspended_seconds() -> float:
    """Return the time spent suspended since boot, which the boot clock counts and the monotonic clock does not."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() if hasattr(time, "CLOCK_BOOTTIME") else 0.0


def read_machine_cpu_time() -> MachineCpuTime:
    """Return the CPU time of all processes."""
    times = psutil.cpu_times()._asdict()
    total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)  # `user` includes guest time
    return MachineCpuTime(total - times["idle"] - times.get("iowait", 0), total, times.get("steal", 0))


def read_process_cpu_seconds() -> float:
    """Return the CPU seconds of this process and of its running or reaped descendants."""
    times, ticks = os.times(), 0
    for pid in _list_descendants(os.getpid()):
        with suppress(OSError, IndexError):  # the process has exited
            ticks += sum(map(int, _read_proc_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))
    return time.process_time() + times.children_user + times.children_system + ticks / os.sysconf("SC_CLK_TCK")


def read_thread_times() -> dict[str, ThreadCpuTime]:
    """Return the statistics of each thread of this process and its descendants, by its `/proc` path."""
    thread_times = {}
    for pid in (os.getpid(), *_list_descendants(os.getpid())):
        for thread in _list_threads(pid):
            with suppress(OSError, ValueError):
                running_ns, waiting_ns, _ = map(int, _read_proc_file(f"{thread}/schedstat").split())
                thread_times[thread] = ThreadCpuTime(running_ns / 1e9, waiting_ns / 1e9)
    return thread_times


@cache
def _read_cpuinfo() -> list[tuple[str, str]]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return [(key.strip(), value.strip()) for key, _, value in (line.partition(":") for line in lines)]


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the quotas, in CPUs, of this process's cgroups and their parents, for cgroup v1 and v2."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {PurePath(line.split(":", 2)[2]) for line in lines if re.match(r"\d+:(|([^:]*,)?cpu(,[^:]*)?):", line)}
    for group in {PurePath("/"), *groups, *(parent for child in groups for parent in child.parents)}:
        v2_file, v1_directory = Path(f"/sys/fs/cgroup{group}/cpu.max"), Path(f"/sys/fs/cgroup/cpu{group}")
        if v2_file.exists():
            quota_us, period_us = v2_file.read_text().split()
        elif (v1_directory / "cpu.cfs_quota_us").exists():
            quota_us, period_us = ((v1_directory / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
        else:
            continue
        if quota_us.strip() not in ("max", "-1"):
            yield int(quota_us) / int(period_us)


def _list_descendants(pid: int) -> Iterator[int]:
    for thread in _list_threads(pid):
        with suppress(OSError):
            for child_pid in map(int, _read_proc_file(f"{thread}/children").split()):
                yield child_pid
                yield from _list_descendants(child_pid)


def _list_threads(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{thread_id}" for thread_id in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _read_proc_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
