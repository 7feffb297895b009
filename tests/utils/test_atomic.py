from pathlib import Path

import pytest
from helpers import read_tree, write_tree

from fsod import InputError, RunError
from fsod.utils.atomic import find_free_path, write_atomically


@pytest.mark.parametrize("is_directory", [False, True])
def test_concurrent_writer_is_rejected(tmp_path, is_directory):
    with write_atomically(tmp_path / "out", is_directory=is_directory) as temporary_path:
        temporary_path.touch()
        with pytest.raises(InputError, match="another process is writing"), write_atomically(tmp_path / "out"):
            pass
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_file_created_during_write_is_preserved(tmp_path):
    with pytest.raises(RunError, match=r"model-2\.onnx"), write_atomically(tmp_path / "model.onnx") as temporary_path:
        temporary_path.write_text("new")
        (tmp_path / "model.onnx").write_text("existing")
    assert read_tree(tmp_path) == {Path("model.onnx"): b"existing", Path("model-2.onnx"): b"new"}


def test_directory_created_during_write_is_preserved(tmp_path):
    with (
        pytest.raises(RunError, match="run-2"),
        write_atomically(tmp_path / "run", is_directory=True) as staging_directory,
    ):
        (staging_directory / "new").touch()
        write_tree(tmp_path, {"run/existing": ""})
    assert set(read_tree(tmp_path)) == {Path("run/existing"), Path("run-2/new")}


def test_overwrite_preserves_other_files(tmp_path):
    write_tree(tmp_path, {"a": "old", "b": "old"})
    with write_atomically(tmp_path, is_directory=True, overwrite=True) as staging_directory:
        (staging_directory / "a").write_text("new")
    assert read_tree(tmp_path) == {Path("a"): b"new", Path("b"): b"old"}


def test_failed_overwrite_changes_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a", overwrite=True) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {Path("a"): b"old"}


def test_stale_staging_directory_does_not_reserve_path(tmp_path):
    (tmp_path / ".predictions.partial").mkdir()
    assert find_free_path(tmp_path / "predictions") == tmp_path / "predictions"
