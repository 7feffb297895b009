"""Expanding files, directories, globs and in-memory objects into images and videos."""

import errno
import glob
import logging
import mimetypes
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from fsod.errors import InputError, format_count
from fsod.media.frame import Frame
from fsod.media.image import IMAGE_SUFFIXES, ImageInput
from fsod.media.video import VideoReader, is_stream
from fsod.utils.paths import PathLike, PathsLike, describe_path_error, to_path_list

MAX_DIRECTORY_DEPTH = 32
_IGNORED_DIRECTORIES = {"__MACOSX", "@eaDir", "__pycache__"}
_OUTPUT_MARKERS = {"run.json", "study.json", "predictions.json", "report.html"}
_MIME_TYPES = mimetypes.MimeTypes().types_map[True]  # the built-in table, which is the same on every machine
_VIDEO_SUFFIXES = {suffix for suffix, mime_type in _MIME_TYPES.items() if mime_type.startswith("video/")}
_BINARY_CONTENT = re.compile(rb"[\x00-\x08]|\AYUV4MPEG2")

logger = logging.getLogger("fsod")

type ImageSource = ImageInput | Iterable[ImageInput]


class MediaPaths(NamedTuple):
    """Input paths in order, and those among them that are videos or streams."""

    paths: list[str]
    videos: set[str]


@dataclass
class FileListing:
    """The files below a directory, in name order."""

    images: list[str] = field(default_factory=list)
    by_suffix: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # all other files
    output_directories: list[str] = field(default_factory=list)  # written by fsod, and not searched
    unreadable_directories: list[str] = field(default_factory=list)


def list_files(root: PathLike) -> FileListing:
    """Return the files below a directory, or the file `root` itself. Hidden files and OS metadata are skipped."""
    listing, root = FileListing(), os.fspath(root)
    for path in [root] if os.path.isfile(root) else _walk_directory(root, (), listing):
        suffix = os.path.splitext(path)[1].lower()
        (listing.images if suffix in IMAGE_SUFFIXES else listing.by_suffix[suffix]).append(path)
    return listing


def expand_sources(sources: PathsLike) -> MediaPaths:
    """Return the images, videos and streams of files, directories and globs. The content identifies a video."""
    media = MediaPaths([], set())
    for pattern in to_path_list(sources):
        if is_stream(pattern):
            paths, videos = [pattern], {pattern}
        elif os.path.isfile(pattern):
            paths, videos = [pattern], {pattern} if is_video_file(pattern) else set()
        else:
            paths, videos = _expand_pattern(pattern)
        media.paths.extend(paths)
        media.videos.update(videos)
    return media._replace(paths=list(dict.fromkeys(media.paths)))


def iterate_images(source: ImageSource) -> Iterator[ImageInput]:
    """Yield each image or video frame of `source`, which may be nested."""
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        values = (source.float() if source.is_floating_point() else source).numpy(force=True)
        source = np.moveaxis(values, -3, -1) if values.ndim >= 3 and values.shape[-3] in (1, 3, 4) else values
    if isinstance(source, Image.Image | bytes | Frame) or (isinstance(source, np.ndarray) and source.ndim != 4):
        yield source
    elif isinstance(source, bytearray | memoryview):
        yield bytes(source)
    elif isinstance(source, str | os.PathLike):
        paths, videos = expand_sources(source)
        for path in paths:
            yield from VideoReader(path) if path in videos else [path]
    elif isinstance(source, Iterable):
        for item in source:
            yield from iterate_images(item)
    else:
        raise InputError(
            f"expected a path, encoded bytes, a PIL image, an array or a tensor, got {type(source).__name__}"
        )


def may_block(source: ImageSource) -> bool:
    """Return whether reading ahead in `source` could wait for images that do not exist yet."""
    if isinstance(source, list | tuple):
        return any(map(may_block, source))
    return isinstance(source, Iterator) or (isinstance(source, str | os.PathLike) and is_stream(os.fspath(source)))


def _expand_pattern(pattern: str) -> MediaPaths:
    """Return the images and videos of a directory or glob."""
    paths, videos, skipped_paths = [], set[str](), []
    for listing in map(list_files, [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern, recursive=True))):
        other_paths = sorted(path for paths in listing.by_suffix.values() for path in paths if not _is_text(path))
        videos.update(filter(is_video_file, listing.images + other_paths))
        paths += listing.images + [path for path in other_paths if path in videos]
        skipped_paths += [path for path in other_paths if path not in videos]
        for directory in listing.unreadable_directories:
            logger.warning("Skipped    %s: Permission denied", directory)
    if skipped_paths:
        count, names = format_count(len(skipped_paths), "file"), ", ".join(skipped_paths[:3])
        logger.warning("Skipped    %s that cannot be read as an image or a video, such as %s", count, names)
    if not paths:
        if describe_path_error(pattern) == os.strerror(errno.EACCES):
            raise InputError(f"{pattern}: {os.strerror(errno.EACCES)}")
        name = re.sub(r"[^@]*:.*@.*", "the source", pattern)  # a mistyped URL may have a password
        raise InputError(f"{name}: no images or videos found; expected a file, a directory, a glob or a URL")
    return MediaPaths(paths, videos)


def _walk_directory(directory: str, parents: tuple[str, ...], listing: FileListing) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in parents:
        raise InputError(f"{directory}: a symbolic link loops back to {real_path}; remove the link")
    if len(parents) > MAX_DIRECTORY_DEPTH:
        raise InputError(f"{directory}: directories are nested deeper than the limit of {MAX_DIRECTORY_DEPTH}")
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except PermissionError as error:
        if not parents:
            raise InputError(f"{directory}: {error.strerror}") from error
        listing.unreadable_directories.append(directory)
        return
    names = {entry.name for entry in entries}
    if parents and names & _OUTPUT_MARKERS:
        listing.output_directories.append(directory)
        return
    if parents and "pyvenv.cfg" in names:
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _IGNORED_DIRECTORIES:
            continue
        if entry.is_dir():
            yield from _walk_directory(entry.path, (*parents, real_path), listing)
        elif entry.is_file() or entry.is_symlink():  # a dangling link is reported when it is read
            yield entry.path


def is_video_file(path: str) -> bool:
    """Return whether the file has several frames. A damaged file counts by its suffix, so that it is reported."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in IMAGE_SUFFIXES and suffix != ".gif":
        return False
    if suffix in _VIDEO_SUFFIXES:
        return True
    if _is_text(path):  # FFmpeg would render it as ANSI art
        return False
    try:
        return len(list(islice(VideoReader(path).iterate_packets(), 2))) == 2
    except InputError, av.FFmpegError:
        return False


def _is_text(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(1024)
    except OSError:
        return False
    return os.path.splitext(path)[1].lower() not in _VIDEO_SUFFIXES and not _BINARY_CONTENT.search(start)
