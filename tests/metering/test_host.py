import os
from pathlib import Path

import pytest
from helpers import write_tree

from energy import host

QUOTAS = {
    "version 2": {"cpu.max": "200000 100000"},
    "version 1": {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
    "on a parent": {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"},
    "several limits": {"cpu/a/b/cpu.cfs_quota_us": "200000", "cpu/a/b/cpu.cfs_period_us": "100000", "cpu.max": "8 1"},
}


@pytest.mark.parametrize("kind", QUOTAS)
def test_usable_cores_respect_cgroup_quota(tmp_path, monkeypatch, kind):
    write_tree(tmp_path, {"proc/self/cgroup": "4:cpu,cpuacct:/a/b\n0::/a/b\n"})
    monkeypatch.setattr(host, "Path", lambda path: Path(f"{tmp_path}{path}"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert host.count_usable_cores() == 16
    write_tree(tmp_path / "sys/fs/cgroup", QUOTAS[kind])
    assert host.count_usable_cores() == 2
