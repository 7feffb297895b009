"""Image decoding to 8-bit RGB, with EXIF orientation, alpha compositing and bit-depth normalization."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from fsod.config.preprocess import PreprocessConfig
from fsod.errors import InputError
from fsod.media.frame import Frame
from fsod.utils.paths import PathLike

MAX_PIXELS = 150_000_000
GRAY_LEVEL = 114  # for padding and behind transparent pixels
PREVIEW_COMMENT = b"fsod-energy preview"  # the JPEG comment of images with rendered boxes
_SUPPORTED_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff"}
_SUPPORTED_SUFFIXES |= {".gif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2"}
_UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".dcm", ".psd", ".tga"}
_UNSUPPORTED_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}  # camera raw formats
IMAGE_SUFFIXES = _SUPPORTED_SUFFIXES | _UNSUPPORTED_SUFFIXES  # an unsupported image is an error, and is not skipped
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError, cv2.error)


type ImageInput = PathLike | bytes | Image.Image | np.ndarray | Frame


def read_image(source: ImageInput, preprocess: PreprocessConfig | None = None) -> tuple[np.ndarray, tuple[int, int]]:
    """Return (H, W, 3) uint8 RGB pixels, resized by `preprocess`, and the oriented (width, height) before resizing."""
    if isinstance(source, Frame):
        return _read_frame(source, preprocess)
    if isinstance(source, np.ndarray):
        is_image = source.ndim >= 2 and source.shape[2:] in ((), (1,), (3,), (4,)) and 0 < source.size <= 4 * MAX_PIXELS
        if not is_image or (source.dtype not in (np.uint8, np.uint16) and source.dtype.kind != "f"):
            raise InputError(
                f"expected a uint8, uint16 or float array of shape (H, W, 3), got {source.dtype} {source.shape}"
            )
        values = source[..., 0] if source.shape[2:] == (1,) else source
        size_wh = (source.shape[1], source.shape[0])
    else:
        with open_image(source) as image:
            size_wh = get_oriented_size(image)
            if preprocess and image is not source:  # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale
                scale = preprocess.compute_scale(size_wh)
                image.draft("RGB", (max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            values = decode_native_depth(source, image)
    pixels = _to_rgb8(values, preprocess.pixel_range if preprocess else None)
    return resize_image(pixels, *(preprocess.compute_scaled_size(size_wh) if preprocess else size_wh)), size_wh


def read_image_size(path: PathLike) -> tuple[int, int]:
    """Return the oriented (width, height) from the file's header."""
    with open_image(path) as image:
        return get_oriented_size(image)


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `pixels` resized without aliasing. Bilinear interpolation is faster, and suffices down to half size."""
    if pixels.shape[:2] == (height, width):
        return pixels
    interpolation = cv2.INTER_AREA if pixels.shape[1] > 2 * width + 1 else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


@contextmanager
def open_image(source: PathLike | bytes | Image.Image) -> Iterator[Image.Image]:
    """Yield a lazily decoded image. Decoding errors within the block become `InputError`."""
    name = f"{len(source)} encoded bytes" if isinstance(source, bytes) else source
    if (
        isinstance(source, str | os.PathLike)
        and (suffix := os.path.splitext(source)[1].lower()) in _UNSUPPORTED_SUFFIXES
    ):
        raise InputError(f"{name}: {suffix[1:].upper()} images are not supported; convert it to JPEG, PNG or TIFF")
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with nullcontext(file) if isinstance(file, Image.Image) else Image.open(file, "r", _PILLOW_FORMATS) as image:
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is outside the limit of {MAX_PIXELS:,} pixels")
            yield image
    except _DECODE_ERRORS as error:
        raise InputError(f"{name}: cannot read this image: {getattr(error, 'strerror', None) or error}") from error


def decode_native_depth(source: ImageInput, image: Image.Image) -> np.ndarray:
    """Return the oriented (H, W), (H, W, 3) or (H, W, 4) values of `image`, which was opened from `source`."""
    if _is_high_bit_depth_color(image) and isinstance(source, str | os.PathLike | bytes):  # Pillow would truncate it
        content = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.fromfile(source, np.uint8)
        bgr = cv2.imdecode(content, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
        if bgr is None:
            raise ValueError("its 16-bit pixels cannot be decoded")
        if not image.has_transparency_data:
            return bgr[..., ::-1]
        alpha = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]
        return np.dstack([bgr[..., ::-1], alpha.astype(np.uint16) * 257])
    oriented = ImageOps.exif_transpose(image) if get_exif_orientation(image) != 1 else image
    if oriented.mode.startswith(("I", "F")):
        return np.asarray(oriented)
    mode = "RGBA" if oriented.has_transparency_data else "RGB"
    return np.asarray(oriented if oriented.mode == mode else oriented.convert(mode))


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum after a 3 x 3 median filter, which removes dead and hot pixels."""
    colors = (values[..., :3] if values.ndim == 3 else values).astype(np.float32)
    is_finite = np.isfinite(colors)
    if not is_finite.all():
        colors[~is_finite] = np.median(colors[is_finite]) if is_finite.any() else 0
    filtered = cv2.medianBlur(np.ascontiguousarray(colors), 3)
    return float(filtered.min()), float(filtered.max())


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the file has more than 8 bits per channel."""
    return image.mode.startswith(("I", "F")) or _is_high_bit_depth_color(image)


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) after applying the EXIF orientation."""
    if image.format == "TIFF":  # Pillow has already applied it
        return image.size
    _is_high_bit_depth_color(image)  # caches the depth; reading a PNG's EXIF data decodes it, which hides the depth
    return (image.height, image.width) if get_exif_orientation(image) in (5, 6, 7, 8) else image.size


def _is_high_bit_depth_color(image: Image.Image) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.mode in ("RGB", "RGBA") and max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    if image.format == "PNG" and (tiles := getattr(image, "tile", None)):
        image.info["is_16_bit_color"] = tiles[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B")
    return image.info.get("is_16_bit_color", False)


def _read_frame(frame: Frame, preprocess: PreprocessConfig | None) -> tuple[np.ndarray, tuple[int, int]]:
    pixel_range = preprocess.pixel_range if preprocess else None
    pixels = _to_rgb8(frame.get_values(pixel_range is not None), pixel_range)
    size_wh = pixels.shape[1], pixels.shape[0]
    width, height = preprocess.compute_scaled_size(size_wh) if preprocess else size_wh
    while pixels.shape[1] > 2 * width + 1 and pixels.shape[0] > 1:  # repeated halving is much faster than INTER_AREA
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return resize_image(pixels, width, height), size_wh


def _infer_pixel_range(colors: np.ndarray) -> tuple[float, float]:
    """Return the range that stands for 0 to 255 in the values' type, or the actual range of raw sensor values."""
    low, high = compute_value_range(colors)
    is_float = colors.dtype.kind == "f"
    if is_float and low > -0.5 and high < 1.5:  # resampling overshoots [0, 1]
        return 0, 1
    white = 255 if is_float else 65535
    is_nominal = low > -white / 16 and high < 1.1 * white and high - low > white / 16
    return (0, white) if is_nominal else (low, high)


def _to_rgb8(values: np.ndarray, pixel_range: tuple[float, float] | None) -> np.ndarray:
    has_alpha = values.shape[2:] == (4,)
    colors = values[..., :3] if has_alpha else values
    if colors.dtype != np.uint8:
        low, high = pixel_range or _infer_pixel_range(colors)
        normalized = (np.nan_to_num(colors.astype(np.float32), nan=low) - low) / ((high - low) or 1)
        colors = (normalized * 256).clip(0, 255).astype(np.uint8)
    if has_alpha:
        opacity = values[..., 3:].astype(np.float32) / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
        colors = (colors * opacity + GRAY_LEVEL * (1 - opacity)).round().astype(np.uint8)
    return cv2.cvtColor(colors, cv2.COLOR_GRAY2RGB) if colors.ndim == 2 else np.ascontiguousarray(colors)
