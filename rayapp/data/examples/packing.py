"""Whole examples into rows, from their lengths alone."""

import bisect

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each item's row. Longest first, each into the fullest row that still has room for it."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows_with: dict[int, list[int]] = {}
    rooms: list[int] = []
    placed, rows = [], 0
    for length in lengths[order].tolist():
        index = bisect.bisect_left(rooms, length)
        if index == len(rooms):
            row, room, rows = rows, capacity, rows + 1
        else:
            room = rooms[index]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[rooms.pop(index)]
        if (left := room - length) not in rows_with:
            bisect.insort(rooms, left)
        rows_with.setdefault(left, []).append(row)
        placed.append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[order] = placed
    return row_of
