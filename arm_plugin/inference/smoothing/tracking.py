"""Follows boxes from frame to frame, with the ByteTrack of Roboflow's `trackers`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from arm_plugin.inference.results import Boxes

LOST_FRAMES = 10  # after which a track ends
_BUFFER = 0.3  # boxes are matched this much larger, to catch one that moves by its own size
_LEAST_IOU = 0.2


class Tracks:
    """Classes play no part, so that a car that turns into a truck keeps its track."""

    def __init__(self, confident: float, numbers: Iterator[int] | None = None) -> None:
        from trackers import BIoU, ByteTrackTracker

        self._confident, self._numbers = confident, numbers or itertools.count()
        self._tracker = ByteTrackTracker(
            lost_track_buffer=LOST_FRAMES,
            track_activation_threshold=confident,
            high_conf_det_threshold=confident,
            minimum_consecutive_frames=1,
            minimum_iou_threshold=_LEAST_IOU,
            iou=BIoU(_BUFFER),
        )

    def update(self, found: Boxes) -> dict[int, int]:
        """For each track that is seen, its box's index. Only a confident box starts a track."""
        from supervision import Detections

        boxes, scores = found.boxes.double().numpy(), found.scores.double().numpy()
        usable = np.flatnonzero(np.isfinite(boxes).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))
        # The class carries the index, because the order changes.
        given = Detections(boxes[usable], confidence=scores[usable], class_id=usable)
        tracked: Any = self._tracker.update(given)
        # ByteTrack would number a track only in its second frame.
        new = (track for track in self._tracker.tracks if track.tracker_id == -1)
        seen = {}
        for row in range(len(tracked)):
            number, index = int(tracked.tracker_id[row]), int(tracked.class_id[row])
            if number == -1 and scores[index] >= self._confident:
                number = next(new).tracker_id = next(self._numbers)
            if number != -1:
                seen[number] = index
        return seen
