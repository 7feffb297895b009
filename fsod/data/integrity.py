"""Verifying that images decode, and that they match their annotations."""

from collections.abc import Sequence
from dataclasses import replace

from energy.host import count_usable_cores
from fsod.errors import InputError, raise_if_errors
from fsod.media import image as image_io
from fsod.structures.dataset import Sample
from fsod.structures.task import Task
from fsod.utils.files import compute_file_sha256
from fsod.utils.threads import parallel_map

_DIHEDRAL_BY_EXIF_ORIENTATION = {5: 4, 6: 6, 7: 7, 8: 5}  # the orientations that swap width and height


def verify_images(
    samples: Sequence[Sample], threads: int | None = None, drop_repeated_boxes: bool = True
) -> tuple[list[Sample], list[str]]:
    """Decode every image. Return the valid samples, with their size, checksum and value range, and the errors."""

    def try_verify(sample: Sample) -> Sample | str:
        try:
            boxes = tuple(dict.fromkeys(sample.boxes)) if drop_repeated_boxes else sample.boxes
            return _verify_image(replace(sample, boxes=boxes))
        except InputError as error:
            return str(error)

    results = list(parallel_map(try_verify, samples, threads or count_usable_cores()))
    errors = sorted(result for result in results if isinstance(result, str))
    return [result for result in results if isinstance(result, Sample)], errors


def verify_task(task: Task, threads: int | None = None) -> Task:
    """Return the task with verified samples, or raise an `InputError` that lists every invalid image."""
    samples = list(dict.fromkeys(task.support + task.validation + task.query + task.threshold_images))
    verified_samples, errors = verify_images(samples, threads)
    raise_if_errors(errors)
    verified = dict(zip(samples, verified_samples, strict=True))
    return task.map_samples(lambda subset: [verified[sample] for sample in subset])


def _verify_image(sample: Sample) -> Sample:
    with image_io.open_image(sample.path) as image:
        if image.info.get("comment") == image_io.PREVIEW_COMMENT:
            raise ValueError("it is a preview from `fsod predict`, with boxes drawn on it; use the original image")
        stored_wh = image.size
        oriented_wh = image_io.get_oriented_size(image)
        orientation = image_io.get_exif_orientation(image)
        value_range = None
        if image_io.is_high_bit_depth(image):
            value_range = image_io.compute_value_range(image_io.decode_native_depth(sample.path, image))
        image.draft("L", (1, 1))
        image.load()
    boxes = sample.boxes
    if sample.size_wh and sample.size_wh != oriented_wh:
        if sample.size_wh != stored_wh:
            sizes = "{} x {}, but its annotation states {} x {}".format(*oriented_wh, *sample.size_wh)
            raise InputError(f"{sample.path}: the image is {sizes}; export the images and annotations together")
        # The labelling tool ignored the EXIF orientation.
        boxes = tuple(box.apply_dihedral(_DIHEDRAL_BY_EXIF_ORIENTATION[orientation]) for box in boxes)
    checksum = compute_file_sha256(sample.path)
    return replace(sample, boxes=boxes, size_wh=oriented_wh, sha256=checksum, value_range=value_range)
