"""The metadata that checkpoints and exports store with their weights."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from fsod.config.preprocess import DEFAULT_MAX_ASPECT, PreprocessConfig
from fsod.errors import InputError
from fsod.records.migrations import METADATA_KEY, migrate_model_metadata
from fsod.records.schema import ImageEntry, RunRecord


class ModelMetadata(BaseModel):
    """Preprocessing, thresholds and lineage. A checkpoint from another project gets the defaults."""

    max_aspect: float | None = DEFAULT_MAX_ASPECT
    pixel_range: tuple[float, float] | None = None
    thresholds: dict[str, float] = {}
    logit_offset: float = 0.0  # to add to the class logits before use; `thresholds` already include it
    training_images: list[ImageEntry] = []  # the support and validation images of this model and its parents
    threshold_sha256: list[str] | None = None  # the images that `thresholds` were selected on; None if unknown
    record_sha256: dict[str, str] = {}  # checksums of sections of its run's record
    training_joules: float | None = None

    @classmethod
    def from_file_metadata(cls, file_metadata: Mapping[str, Any], record: RunRecord | None = None) -> ModelMetadata:
        """Return the metadata of a checkpoint or export. `record` is that of its run directory, if any."""
        try:
            return cls.model_validate(migrate_model_metadata(file_metadata, record))
        except ValueError as error:
            raise InputError(
                f"the model's `{METADATA_KEY}` metadata is corrupt; train or export it again: {error}"
            ) from error

    def to_file_metadata(self) -> dict[str, str]:
        """Return the entry to store in a checkpoint or export."""
        return {METADATA_KEY: self.model_dump_json()}

    def get_preprocess(self, imgsz: int) -> PreprocessConfig:
        """Return the model's preprocessing, given its image size."""
        return PreprocessConfig(imgsz, self.max_aspect, self.pixel_range)
