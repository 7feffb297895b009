"""Locating or downloading the pretrained weights. The download is the only implicit network access."""

import hashlib
import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

from fsod.errors import InputError
from fsod.records.run import MODEL_FILE
from fsod.utils.atomic import write_atomically
from fsod.utils.files import compute_file_sha256
from fsod.utils.paths import PathLike, describe_path_error

COCO_WEIGHTS_URL = "https://github.com/ultralytics/assets/releases/download/v8.3.0/yolov8n.pt"
COCO_WEIGHTS_SHA256 = "f59b3d833e2ff32e194b5bb8e08d211dc7c5bdf144b90d2c8412c47ccfc83b36"
RANDOM_WEIGHTS = "none"  # the value of --weights that trains from scratch


def resolve_checkpoint_path(model: PathLike) -> Path:
    """Return the absolute path of a checkpoint, or of the checkpoint in a run directory."""
    path = Path(os.path.abspath(model))
    if cause := describe_path_error(path):
        raise InputError(f"{model}: {cause}; expected a run directory or a model file")
    if path.is_dir() and (cause := describe_path_error(path / MODEL_FILE)):
        raise InputError(f"{model}: not a run directory ({MODEL_FILE}: {cause})")
    return path / MODEL_FILE if path.is_dir() else path


def get_requested_weights(weights: PathLike | None) -> str | None:
    """Return `weights`, or else `FSOD_WEIGHTS`, or else None."""
    return os.fspath(weights or os.environ.get("FSOD_WEIGHTS", "")) or None


def resolve_weights(weights: PathLike | None) -> Path | None:
    """Return the requested checkpoint, by default the COCO weights, or None for `RANDOM_WEIGHTS`."""
    if (requested := get_requested_weights(weights)) is None:
        return _download_coco_weights()
    return None if requested.lower() == RANDOM_WEIGHTS else resolve_checkpoint_path(requested)


def get_cached_weights_path() -> Path:
    """Return the path of the COCO weights in the user's cache."""
    return user_cache_path("fsod-energy") / "yolov8n.pt"


def _download_coco_weights() -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen

    path = get_cached_weights_path()
    if path.exists() and compute_file_sha256(path) == COCO_WEIGHTS_SHA256:
        return path
    logging.getLogger("fsod").info("Downloading %s (6.5 MB, AGPL-3.0) to %s", COCO_WEIGHTS_URL, path)
    try:
        with urlopen(COCO_WEIGHTS_URL, timeout=30) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != COCO_WEIGHTS_SHA256:
            raise OSError("the SHA-256 does not match")
    except (OSError, HTTPException) as error:
        raise InputError(
            f"could not download the COCO weights ({error}); download {COCO_WEIGHTS_URL} "
            f"(SHA-256 {COCO_WEIGHTS_SHA256}), and pass it with --weights or FSOD_WEIGHTS"
        ) from error
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_bytes(content)
    return path
