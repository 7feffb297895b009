import os

from fsod.utils.locks import lock_host
from fsod.utils.paths import get_dataset_root, make_output_names


def test_dataset_root_of_annotation_file(tmp_path):
    assert get_dataset_root(tmp_path / "dataset/annotations/instances.json") == tmp_path / "dataset"


def test_output_names_are_unique():
    names = make_output_names(["in/a/x.jpg", "in/b/x.jpg", "in/b/x.png"])
    assert list(names.values()) == ["a/x", "b/x", "b/x-png"]


def test_host_lock_is_world_readable_under_any_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_HOST_LOCK", str(tmp_path / "lock"))
    previous_umask = os.umask(0o077)
    try:
        with lock_host():
            assert (tmp_path / "lock").stat().st_mode & 0o044 == 0o044
    finally:
        os.umask(previous_umask)
