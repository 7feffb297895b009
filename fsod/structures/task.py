"""`Task`: the images that train, validate and evaluate one run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsod.enums import ExclusionReason, QueryRule, Scope
from fsod.structures.dataset import GroundTruth, Sample, collect_labels


class Exclusion(NamedTuple):
    """Why an image is not used, as a category and as a sentence."""

    reason: ExclusionReason
    description: str


@dataclass(frozen=True)
class Task:
    """A support set and a query set. Under cross-validation they are the same images."""

    classes: list[str]
    support: list[Sample]
    query: list[Sample] = field(default_factory=list)
    query_rule: QueryRule = QueryRule.FOLDS_DISABLED
    validation: list[Sample] = field(default_factory=list)  # selects the checkpoint, with `select="best"`
    threshold_images: list[Sample] = field(default_factory=list)  # select the thresholds, if there are no folds
    folds: list[list[Sample]] = field(default_factory=list)  # disjoint parts of the support set
    scene_ids: dict[str, int] = field(default_factory=dict)  # by path, for the support and query sets
    scope: Scope | None = None
    exclusions: dict[str, Exclusion] = field(default_factory=dict)  # by image name
    warning_counts: dict[str, int] = field(default_factory=dict)

    @property
    def is_cross_validated(self) -> bool:
        """Whether the reported metrics come from out-of-fold predictions."""
        return self.query_rule is QueryRule.CROSS_VALIDATION

    @property
    def fold_samples(self) -> list[Sample]:
        """The samples of all folds, in the order of the support set."""
        in_folds = {sample for fold in self.folds for sample in fold}
        return [sample for sample in self.support if sample in in_folds]

    def map_samples(self, function: Callable[[list[Sample]], list[Sample]]) -> Task:
        """Return the task with `function` applied to each of its lists of samples."""
        return replace(
            self,
            support=function(self.support),
            query=function(self.query),
            validation=function(self.validation),
            threshold_images=function(self.threshold_images),
            folds=list(map(function, self.folds)),
        )

    def hold_out(self, fold: list[Sample]) -> Task:
        """Return the task that trains on the support set without `fold` and the gaps between folds."""
        held_out = set(fold)
        gap = {name for name, exclusion in self.exclusions.items() if exclusion.reason is ExclusionReason.TIME_GAP}
        return Task(
            self.classes, [sample for sample in self.support if sample not in held_out and sample.name not in gap]
        )

    def find_single_fold_labels(self) -> set[int]:
        """Return the classes that no fold's model is both trained and evaluated on."""
        evaluable = (collect_labels(self.hold_out(fold).support) & collect_labels(fold) for fold in self.folds)
        return collect_labels(self.fold_samples).difference(*evaluable)

    def get_query_ground_truth(self) -> GroundTruth:
        """Return the ground truth of the reported metrics."""
        return self.get_threshold_ground_truth() if self.is_cross_validated else GroundTruth(self.classes, self.query)

    def get_threshold_ground_truth(self) -> GroundTruth:
        """Return the ground truth that thresholds are selected on, without the classes that occur in only one fold."""
        if not self.folds:
            return GroundTruth(self.classes, self.threshold_images)
        excluded = self.find_single_fold_labels()
        samples = [
            replace(sample, boxes=tuple(box for box in sample.boxes if box.label not in excluded))
            for sample in self.fold_samples
        ]
        return GroundTruth(self.classes, samples)
