"""N-way K-shot sampling of the support set, as a bipartite matching in which no image counts for two classes."""

from collections import defaultdict, deque

from fsod.data.duplicates import Duplicates, find_duplicates
from fsod.data.similarity import ThumbnailCache
from fsod.data.splits import HOLDOUT_FRACTION, Splits, shuffle_by_name
from fsod.enums import ExclusionReason, QueryRule
from fsod.errors import InputError, format_count
from fsod.structures.dataset import Sample
from fsod.structures.task import Exclusion


class SupportSampler:
    """Adds one image per class in each round, so the support set for a smaller K is a subset of that for a larger K."""

    def __init__(
        self, pool: list[Sample], class_count: int, query_duplicates: Duplicates, pool_duplicates: Duplicates
    ) -> None:
        self._candidates: list[deque[Sample]] = [deque() for _ in range(class_count)]
        for sample in pool:
            for label in sample.labels:
                self._candidates[label].append(sample)
        self.image_counts = [len(samples) for samples in self._candidates]
        self.exclusions: dict[str, Exclusion] = {}
        self._deferred: list[deque[Sample]] = [deque() for _ in range(class_count)]  # duplicates of query images
        self._query_duplicates, self._pool_duplicates = query_duplicates, defaultdict(list)
        for sample, duplicates in pool_duplicates.items():
            for duplicate in duplicates:
                self._pool_duplicates[sample].append(duplicate)
                self._pool_duplicates[duplicate.sample].append(duplicate._replace(sample=sample))
        self._assigned_labels: dict[Sample, int] = {}
        # [a][b] is the ordered set of selected images that contain class a and count for class b.
        self._selected: list[defaultdict[int, dict[Sample, None]]] = [defaultdict(dict) for _ in range(class_count)]

    @property
    def support(self) -> list[Sample]:
        """The images selected so far."""
        return list(self._assigned_labels)

    def count_shots(self, label: int) -> int:
        """Return the number of selected images that count for a class."""
        return len(self._selected[label][label])

    def add_shot(self) -> int | None:
        """Add one image per class, rarest class first. Return the label of a class that has none left, or None."""
        for label in sorted(range(len(self.image_counts)), key=self.image_counts.__getitem__):
            # A duplicate of a query image is the last resort, because that query image must then be excluded.
            if not (self._augment_matching(label, self._candidates) or self._augment_matching(label, self._deferred)):
                return label
        return None

    def _augment_matching(self, label: int, queues: list[deque[Sample]]) -> bool:
        """Search breadth-first for an augmenting path: a class takes an image from another that can replace it."""
        parents, frontier = {label: label}, [label]
        for current in frontier:
            if sample := self._pop_candidate(current, queues):
                self._assign_sample(sample, current)
                while current != label:
                    self._assign_sample(next(iter(self._selected[parents[current]][current])), parents[current])
                    current = parents[current]
                return True
            neighbors = [
                assigned for assigned, samples in self._selected[current].items() if samples and assigned not in parents
            ]
            parents.update(dict.fromkeys(neighbors, current))
            frontier += neighbors
        return False

    def _pop_candidate(self, label: int, queues: list[deque[Sample]]) -> Sample | None:
        while queues[label]:
            sample = queues[label].popleft()
            if sample in self._assigned_labels:
                continue
            if duplicate := next(
                (entry for entry in self._pool_duplicates[sample] if entry.sample in self._assigned_labels), None
            ):
                self.exclusions[sample.name] = Exclusion(ExclusionReason.DUPLICATE, f"not trained on: {duplicate}")
            elif queues is self._candidates and sample in self._query_duplicates:
                description = f"not trained on: {self._query_duplicates[sample][0]}"
                self.exclusions[sample.name] = Exclusion(ExclusionReason.DUPLICATE, description)
                self._deferred[label].append(sample)
            else:
                self.exclusions.pop(sample.name, None)
                return sample
        return None

    def _assign_sample(self, sample: Sample, assigned_label: int) -> None:
        for label in sample.labels:
            self._selected[label][self._assigned_labels.get(sample, assigned_label)].pop(sample, None)
            self._selected[label][assigned_label][sample] = None
        self._assigned_labels[sample] = assigned_label


def sample_support(
    splits: Splits, classes: list[str], shot_count: int, seed: int, thumbnail_cache: ThumbnailCache
) -> tuple[list[Sample], dict[str, Exclusion]]:
    """Return `shot_count` images per class, and the duplicates that were skipped.

    Only selected images are decoded. If there are duplicates among them, sampling is repeated without those.
    """
    pool = shuffle_by_name(splits.pool, seed)
    checked: list[Sample] = []
    sampler = SupportSampler(pool, len(classes), {}, {})
    while True:
        exhausted_label = next((label for _ in range(shot_count) if (label := sampler.add_shot()) is not None), None)
        if set(sampler.support) <= set(checked):
            break
        lookahead = [sample for sample in pool if sample.labels][: 2 * len(checked)]  # doubling bounds the iterations
        checked = list(dict.fromkeys(checked + sampler.support + lookahead))
        duplicates = [find_duplicates(checked, references, thumbnail_cache) for references in (splits.query, None)]
        sampler = SupportSampler(pool, len(classes), *duplicates)
    if exhausted_label is None:
        return sampler.support, sampler.exclusions

    rare_labels = [label for label, count in enumerate(sampler.image_counts) if count < shot_count]
    counts = (
        f"class {classes[label]!r} has {format_count(sampler.image_counts[label], 'training image')}"
        for label in rare_labels or [exhausted_label]
    )
    reason = ", ".join(counts)
    if not rare_labels:
        usable_count = sampler.count_shots(exhausted_label)
        reason += f", of which only {usable_count} are neither duplicates nor needed by another class"
    if splits.query_rule is QueryRule.HOLDOUT:
        reason += f", after holding out {HOLDOUT_FRACTION:.0%} for evaluation"
    raise InputError(f"too few images for --shots {shot_count}: {reason}; lower --shots, or select fewer --classes")
