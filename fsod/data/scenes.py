"""Grouping correlated images into scenes, which a split must not divide.

Scenes are the connected components of three kinds of link: between near-identical images, between the frames of one
recording, and between images with one viewpoint. The last two are omitted where they would leave nothing to split.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fsod.data.duplicates import MAX_IMAGES_PER_SOURCE, get_source_name
from fsod.data.recordings import Recordings, find_recordings
from fsod.data.similarity import ThumbnailCache, are_near_identical, find_similar_pairs
from fsod.structures.dataset import Sample

type SceneIds = dict[str, int]  # image path -> scene id
type _Edge = tuple[int, int]

# Fitted on the 13 benchmark datasets, where frames of different videos have correlations of up to 0.86.
_MIN_CORRELATION = 0.9
_MAX_NEIGHBORS = 6
_MAX_VIEWPOINT_FRACTION = 1 / 4  # of the images; a larger group is a fixed camera, and not a burst of photos
_MAX_BURST_SIZE = 5  # the same limit in a small dataset
_MAX_RECORDING_FRACTION = 3 / 4  # of the evaluated images; a larger recording is split by time


class Scenes(NamedTuple):
    """The scene of each image, and the recordings among the images."""

    ids: SceneIds
    recordings: Recordings


def find_scenes(
    samples: Sequence[Sample],
    thumbnail_cache: ThumbnailCache,
    evaluated: Collection[Sample] | None = None,
    links_recordings: bool = True,
    compares_content: bool = True,
) -> Scenes:
    """Return the scenes, independent of the order of `samples`. `evaluated` is a subset, by default all of them."""
    samples = sorted({sample.path: sample for sample in samples}.values(), key=lambda sample: sample.name)
    indices = {sample.path: index for index, sample in enumerate(samples)}
    recordings = find_recordings(samples, thumbnail_cache)
    sequences = [[indices[frame.path] for frame in frames] for frames in recordings.values()]
    evaluated_indices = {indices[sample.path] for sample in evaluated or samples}
    max_frame_count = _MAX_RECORDING_FRACTION * len(evaluated_indices) if links_recordings else -1
    groups = [frames for frames in sequences if len(evaluated_indices.intersection(frames)) <= max_frame_count]
    edges = [(group[0], index) for group in groups + _group_by_upload(samples) for index in group[1:]]
    if compares_content and len(samples) > 1:
        thumbnails = thumbnail_cache.get_thumbnails(samples)
        edges += _link_near_identical(samples, thumbnails, sequences)
        edges += _link_viewpoints(thumbnails, edges)
    return Scenes(dict(zip(indices, _find_components(len(samples), edges).tolist(), strict=True)), recordings)


def find_shared_scenes(
    samples: Iterable[Sample], references: Iterable[Sample], scene_ids: SceneIds
) -> dict[Sample, Sample]:
    """Return sample -> a reference in the same scene, for the samples that have one."""
    by_scene = {scene_ids[reference.path]: reference for reference in references}
    return {sample: by_scene[scene_ids[sample.path]] for sample in samples if scene_ids[sample.path] in by_scene}


def _group_by_upload(samples: list[Sample]) -> list[list[int]]:
    copies = defaultdict(list)
    for index, sample in enumerate(samples):
        copies[get_source_name(sample)].append(index)
    return [indices for source, indices in copies.items() if source and len(indices) <= MAX_IMAGES_PER_SOURCE]


def _link_near_identical(samples: list[Sample], thumbnails: np.ndarray, sequences: list[list[int]]) -> list[_Edge]:
    """Compare each frame with the first of its static period, so that slow motion does not chain a whole recording."""

    def is_match(index: int, other: int, transform: int = 0) -> bool:
        return are_near_identical(samples[index], samples[other], thumbnails[index], thumbnails[other], transform)

    edges = []
    for first, *frames in sequences:
        for index in frames:
            first = first if is_match(first, index) else index
            edges.append((first, index))
    # An empty background recurs in all recordings of a camera, and must not join them.
    empty_frames = [index for frames in sequences if len(sequences) > 1 for index in frames if not samples[index].boxes]
    # The search returns few neighbors, so it is repeated on one image per component until none is joined.
    while len(roots := np.setdiff1d(_find_components(len(samples), edges), empty_frames)) > 1:
        queries, neighbors, transforms = find_similar_pairs(thumbnails[roots], _MIN_CORRELATION, _MAX_NEIGHBORS)
        pairs = zip(roots[queries].tolist(), roots[neighbors].tolist(), transforms.tolist(), strict=True)
        if not (new_edges := [pair[:2] for pair in pairs if is_match(*pair)]):
            break
        edges += new_edges
    return edges


def _link_viewpoints(thumbnails: np.ndarray, edges: list[_Edge]) -> Iterator[_Edge]:
    queries, neighbors, _ = find_similar_pairs(thumbnails, _MIN_CORRELATION, _MAX_NEIGHBORS)
    candidates = list(zip(queries.tolist(), neighbors.tolist(), strict=True))
    components = _find_components(len(thumbnails), edges + candidates)
    max_size = max(_MAX_VIEWPOINT_FRACTION * len(thumbnails), min(_MAX_BURST_SIZE, len(thumbnails) / 2))
    is_small = np.bincount(components)[components] <= max_size
    return (edge for edge in candidates if is_small[edge[0]])


def _find_components(node_count: int, edges: Iterable[_Edge]) -> np.ndarray:
    """Return the smallest index in each node's connected component, by union-find."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for edge in edges:
        smaller, larger = sorted(map(find_root, edge))
        parents[larger] = smaller
    return np.array([find_root(node) for node in range(node_count)], int)
