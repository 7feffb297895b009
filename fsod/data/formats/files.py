"""Resolving the paths in annotation files, which may have been written on another machine, to local images."""

import os
import re
import unicodedata
from collections import defaultdict
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from fsod.errors import InputError
from fsod.media.image import IMAGE_SUFFIXES

_SPLIT_NAME = re.compile(
    r"(?:obj_|images?[_-]|labels?[_-])?(train|val|test)(?:ing|id|idation)?[_-]?(?:\d*|data|set|images|labels)", re.I
)


class ImageIndex:
    """Finds the image that an annotation refers to, by its file stem."""

    def __init__(self, paths: list[str]) -> None:
        self._paths_by_stem = defaultdict(list)
        for path in paths:
            self._paths_by_stem[get_stem(path)].append(path)

    def __contains__(self, reference: str) -> bool:
        return get_stem(reference.replace("\\", "/")) in self._paths_by_stem

    def find_image(self, reference: str, annotation_path: str, split: str | None) -> str:
        """Return the image's path. Ties go to the referenced directories, then the annotation's, then the split's."""
        components = [unicodedata.normalize("NFC", name) for name in reference.replace("\\", "/").split("/")]
        candidates = self._paths_by_stem.get(get_stem(components[-1])) or self._paths_by_stem.get(components[-1])
        if not candidates:
            raise InputError(f"no image {reference!r} in the dataset's directory; add it, or remove its annotation")
        if len(candidates) == 1:
            return candidates[0]
        directory = os.path.dirname(annotation_path)

        def rank_candidate(path: str) -> tuple[int, bool, bool, int]:
            names = unicodedata.normalize("NFC", path).split(os.sep)
            common_suffix = sum(takewhile(bool, map(str.__eq__, names[::-1], components[::-1], strict=False)))
            common_prefix = len(os.path.commonpath([path, directory]))
            return common_suffix, os.path.dirname(path) == directory, parse_split(*names[-3:-1]) == split, common_prefix

        best, second = sorted(candidates, key=rank_candidate, reverse=True)[:2]
        if rank_candidate(best) == rank_candidate(second):
            raise InputError(f"{reference!r} matches both {best} and {second}; rename one of them")
        return best

    def find_sidecar_image(self, reference: str, annotation_path: str, split: str | None) -> str:
        """Return the image of a per-image annotation file. The file's own stem wins, because users rename both."""
        same_stem = os.path.splitext(annotation_path)[0] + (os.path.splitext(reference)[1] or ".")
        try:
            return self.find_image(same_stem, annotation_path, split)
        except InputError:
            return self.find_image(reference or os.path.basename(same_stem), annotation_path, split)


def get_stem(path: str) -> str:
    """Return the file name without its suffix, in Unicode NFC, because macOS stores names decomposed."""
    return unicodedata.normalize("NFC", os.path.splitext(os.path.basename(path))[0])


def get_relative_name(path: str, root: Path) -> str:
    """Return `path` relative to `root`, with forward slashes."""
    prefix = f"{root}{os.sep}"
    return (path[len(prefix) :] if path.startswith(prefix) else os.path.relpath(path, root)).replace(os.sep, "/")


def has_image_suffix(path: str) -> bool:
    """Return whether `path` names an image file."""
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def parse_split(*names: str) -> str | None:
    """Return "train", "val" or "test" for the last of `names` that denotes a split, or None."""
    matches = (_SPLIT_NAME.fullmatch(name) for name in reversed(names))
    return next((match[1].lower() for match in matches if match), None)


def resolve_reference(reference: str, base_directories: list[Path], try_suffixes: bool = True) -> str:
    """Return the first existing path for `reference`: as written, and then without its leading directories."""
    components = _split_components(reference)
    # Dropping the split's directory would resolve `valid/images` to the `images` of another split.
    min_length = 2 if parse_split(*components[-2:-1]) else 1
    starts = range(max(len(components) - min_length, 0) + 1)
    suffixes = [components[start:] for start in starts if ".." not in components[start:]]
    shortened = [os.path.join(base, *suffix) for suffix in suffixes for base in base_directories if try_suffixes]
    candidates = list(dict.fromkeys(map(os.path.normpath, _join_reference(reference, base_directories) + shortened)))
    for path in candidates:
        if os.path.exists(path):
            return path
    raise InputError(f"cannot find {reference!r}; tried {', '.join(candidates)}")


def exists_as_written(reference: str, base_directories: list[Path]) -> bool:
    """Return whether `reference` resolves without dropping directories."""
    return any(map(os.path.exists, _join_reference(reference, base_directories)))


def is_nested_relative(reference: str) -> bool:
    """Return whether `reference` is a relative path that starts with a directory name."""
    path = PureWindowsPath(reference)
    return not path.anchor and len(path.parts) > 1 and path.parts[0] != ".."


def _split_components(reference: str) -> list[str]:
    path = PureWindowsPath(reference)  # accepts both kinds of slash
    return list(path.parts[1:] if path.anchor else path.parts)


def _join_reference(reference: str, base_directories: list[Path]) -> list[str]:
    components = _split_components(reference)
    paths = [os.path.join(directory, reference.replace("\\", "/")) for directory in base_directories]
    if components[:1] == [".."]:  # Roboflow writes `../train/images` for a directory inside the export
        paths.insert(0, os.path.join(base_directories[0], *(name for name in components if name != "..")))
    return paths
