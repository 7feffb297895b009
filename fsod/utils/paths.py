"""Path arguments, dataset roots and output names."""

import os
from collections.abc import Iterable
from pathlib import Path

from fsod.errors import InputError, raise_if_errors

type PathLike = str | os.PathLike[str]
type PathsLike = PathLike | Iterable[PathLike]

_MAX_STEM_BYTES = 235  # leaves space for a counter and a suffix in a 255-byte file name


def to_path_list(paths: PathsLike | None) -> list[str]:
    """Return zero, one or several paths as a list of strings."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or [])]


def require_existing_paths(paths: PathsLike | None) -> list[str]:
    """Return `to_path_list(paths)`, or raise `InputError` if one of them does not exist."""
    path_list = to_path_list(paths)
    raise_if_errors([f"{path}: {cause}" for path in path_list if (cause := describe_path_error(path))])
    return path_list


def describe_path_error(path: PathLike) -> str | None:
    """Return why `path` cannot be accessed, or None. `os.path.exists` would hide a permission error."""
    try:
        os.stat(path)
    except FileNotFoundError, ValueError:
        return "no such file or directory"
    except OSError as error:
        return error.strerror
    return None


def get_dataset_root(data: PathLike) -> Path:
    """Return the directory of a dataset, given that directory, a file in it, or a file in its annotation directory."""
    path = Path(os.path.abspath(data))
    if path.is_dir():
        return path
    return path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent


def get_dataset_name(data: PathLike) -> str:
    """Return the name of a dataset's directory."""
    return get_dataset_root(data).name or "data"


def require_outside(output_directory: Path, input_directory: Path) -> None:
    """Raise `InputError` if `output_directory` is inside `input_directory`."""
    if output_directory.resolve().is_relative_to(input_directory.resolve()):
        raise InputError(
            f"the output directory {output_directory} is inside the input {input_directory}; set --out to another path"
        )


def make_output_names(paths: Iterable[str], separator: str = "/") -> dict[str, str]:
    """Return path -> a unique name without a suffix, relative to the common parent directory."""
    path_by_absolute = {os.path.abspath(path): path for path in paths}
    parent = os.path.commonpath([os.path.dirname(path) for path in path_by_absolute] or ["/"])
    names, used_names = {}, set()
    for absolute_path, path in path_by_absolute.items():
        relative_stem, suffix = os.path.splitext(os.path.relpath(absolute_path, parent).replace(os.sep, separator))
        directory, stem = os.path.split(relative_stem)
        if len(os.fsencode(stem)) > _MAX_STEM_BYTES:
            stem = os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        name, counter = os.path.join(directory, stem), 1
        if name.casefold() in used_names:
            name = prefix = name + suffix[:6].replace(".", "-")
            while name.casefold() in used_names:
                counter += 1
                name = f"{prefix}-{counter}"
        used_names.add(name.casefold())
        names[path] = name
    return names
