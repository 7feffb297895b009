"""Size-limited file reads and checksums. Read errors become `InputError`."""

import hashlib
import json
import os
from typing import Any
from xml.etree import ElementTree

from fsod.errors import InputError
from fsod.utils.paths import PathLike

MAX_LABEL_FILE_BYTES = 8 * 2**20  # a file that describes one image
MAX_INDEX_FILE_BYTES = 2**30  # a file that describes a dataset


def compute_file_sha256(path: PathLike) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_bytes(path: PathLike, max_bytes: int = MAX_LABEL_FILE_BYTES) -> bytes:
    """Return the contents of a file of at most `max_bytes`."""
    try:
        if (size_bytes := os.path.getsize(path)) > max_bytes:
            raise InputError(f"{path}: {size_bytes:,} bytes is larger than the limit of {max_bytes // 2**20} MiB")
        with open(path, "rb", buffering=0) as file:
            return file.read(size_bytes)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: PathLike, max_bytes: int = MAX_LABEL_FILE_BYTES) -> str:
    """Return the contents of a UTF-8 file, without a byte-order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def read_list_file(path: PathLike) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each line that is neither blank nor a `#` comment."""
    lines = enumerate(map(str.strip, read_text(path, MAX_INDEX_FILE_BYTES).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_json(path: PathLike) -> Any:
    """Return a parsed JSON file."""
    content = read_bytes(path, MAX_INDEX_FILE_BYTES)
    try:
        return json.loads(content)
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def read_xml(path: PathLike, max_bytes: int = MAX_LABEL_FILE_BYTES) -> ElementTree.Element:
    """Return the root element of an XML file that defines no entities."""
    content = read_bytes(path, max_bytes)
    if b"<!ENTITY" in content:
        raise InputError(f"{path}: XML entity definitions are not allowed; remove the DOCTYPE")
    try:
        return ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML: {error}") from error
