"""Splitting a recording by time, and what a split's metrics generalize to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

import numpy as np

from fsod.data.recordings import Recordings, parse_frame_name
from fsod.data.scenes import SceneIds, Scenes
from fsod.enums import Scope
from fsod.structures.dataset import Sample

GAP_FRACTION = 0.03  # of a recording's frames, and at least one


def assign_time_blocks(scenes: Scenes, block_count: int) -> SceneIds:
    """Return group ids in which each recording that has several scenes is cut into up to `block_count` blocks."""
    group_ids, next_id = dict(scenes.ids), len(scenes.ids)
    for frames in scenes.recordings.values():
        periods = [list(period) for _, period in groupby(frames, lambda frame: scenes.ids[frame.path])]
        if (count := min(block_count, (len(periods) + 1) // 2)) < 2:  # each block must survive its gap
            group_ids |= {frame.path: scenes.ids[frames[0].path] for frame in frames}
            continue
        for block in np.array_split(range(len(periods)), count):
            group_ids |= {frame.path: next_id for index in block for frame in periods[index]}
            next_id += 1
    return group_ids


def remove_gaps(parts: Sequence[list[Sample]], scenes: Scenes) -> list[list[Sample]]:
    """Return the parts of a split without the frames that border on another part, or whose scene is mostly in one."""
    part_indices = {sample.path: index for index, part in enumerate(parts) for sample in part}
    removed_paths: set[str] = set()
    for frames in scenes.recordings.values():
        gap_size = max(round(GAP_FRACTION * len(frames)), 1)
        blocks = [list(block) for _, block in groupby((frame.path for frame in frames), part_indices.get)]
        for index in range(1, len(blocks)):
            earlier, later = blocks[index - 1], blocks[index]
            gap = earlier[-gap_size:] if len(earlier) > len(later) else later[:gap_size]
            removed_paths.update(gap)
            blocks[index] = [path for path in later if path not in gap] or later
    counts_by_scene: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for path, index in part_indices.items():
        counts_by_scene[scenes.ids[path]][index] += path not in removed_paths
    owners = {scene_id: counts.most_common(1)[0][0] for scene_id, counts in counts_by_scene.items()}
    return [
        [sample for sample in part if sample.path not in removed_paths and owners[scenes.ids[sample.path]] == index]
        for index, part in enumerate(parts)
    ]


def find_scope(splits: Iterable[tuple[Collection[Sample], Iterable[str]]], recordings: Recordings) -> Scope:
    """Return the scope of most evaluated images. Each split has its evaluated images and its training images' paths."""
    names = {frame.path: name for name, frames in recordings.items() for frame in frames}
    counts: Counter[Scope] = Counter()
    for evaluated, training_paths in splits:
        # The training images of a stored model may be known only by name.
        frame_names = (parse_frame_name(path) for path in training_paths if names)
        trained_names = {frame_name.recording for frame_name in frame_names if frame_name}
        for name in (names.get(sample.path) for sample in evaluated):
            scope = Scope.SAME_RECORDING if name in trained_names else Scope.OTHER_RECORDINGS
            counts[Scope.SIMILAR_IMAGES if name is None else scope] += 1
    return max(Scope, key=counts.__getitem__)
