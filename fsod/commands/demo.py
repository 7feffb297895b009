"""`fsod.demo`: the paper's two stages on synthetic shapes, without network access."""

import logging
from pathlib import Path

from fsod.commands.train import train
from fsod.data.synthetic import BASE_CLASSES, IMAGE_SIZE_PX, NOVEL_CLASSES, generate_shapes_dataset
from fsod.inference.model import load
from fsod.inference.weights import RANDOM_WEIGHTS, get_requested_weights, resolve_weights
from fsod.media.visualization import CONTACT_SHEET_TILE, draw_boxes, make_contact_sheet
from fsod.records.run import Run
from fsod.utils.atomic import find_free_path, write_atomically
from fsod.utils.paths import PathLike

logger = logging.getLogger("fsod")


def demo(out: PathLike | None = None, weights: PathLike | None = None) -> tuple[Run, Path]:
    """Return the few-shot run and the path of an image of its detections. `weights` replaces the pretraining stage."""
    directory = Path(out or find_free_path(Path("fsod-demo")))
    base_weights = resolve_weights(weights) if get_requested_weights(weights) else None
    with write_atomically(directory, is_directory=True) as staging_directory:
        generate_shapes_dataset(staging_directory / "new-shapes", NOVEL_CLASSES, {"train": 40, "test": 60}, seed=1)
        if not base_weights:
            generate_shapes_dataset(staging_directory / "base-shapes", BASE_CLASSES, {"train": 400, "test": 40}, seed=0)
    if not base_weights:
        logger.info("Stage 1    pretraining from random weights on %s", ", ".join(BASE_CLASSES))
        base_data, base_directory = directory / "base-shapes", directory / "stage-1"
        base = train(base_data, "all", weights=RANDOM_WEIGHTS, epochs=14, imgsz=IMAGE_SIZE_PX, out=base_directory)
        logger.info("           %s; %.3g Wh, %s\n", base.metrics, base.finetune.wh, base.energy)
        base_weights = base.folder

    logger.info("Stage 2    fine-tuning on 5 images each of %s", ", ".join(NOVEL_CLASSES))
    run = train(directory / "new-shapes", 5, weights=base_weights, imgsz=IMAGE_SIZE_PX, out=directory / "stage-2")
    tiles = [
        draw_boxes(
            str(result.source), result.normalized_xyxy, result.labels, result.classes, result.scores, CONTACT_SHEET_TILE
        )
        for result in load(run).predict([directory / "new-shapes" / entry.path for entry in run.task.query[:8]])
    ]
    make_contact_sheet(tiles, column_count=4).save(directory / "detections.png")
    return run, directory / "detections.png"
