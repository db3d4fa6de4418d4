"""What of a row is trained, and where its documents begin. B: rows, T: tokens per row."""

import numpy as np

NO_PAD = -1


def mask(
    tokens: np.ndarray, lengths_B: np.ndarray, width: int, end_id: int, pad_id: int | None, mask_eod: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pad rows that lie end to end. Return their ids, which are trained, and their positions in documents.

    A `pad_id` is Megatron's: it is never trained, and is replaced by 0.
    """
    column_T = np.arange(width, dtype=np.int32)
    is_token_BT = column_T < lengths_B[:, None]
    ids_BT = np.full(is_token_BT.shape, end_id if pad_id is None else pad_id, np.int64)
    ids_BT[is_token_BT] = tokens
    follows_end_BT = np.roll(ids_BT == end_id, 1, axis=1)
    positions_BT = column_T - np.maximum.accumulate(np.where(follows_end_BT, column_T, 0), axis=1)
    if pad_id is not None:
        is_token_BT = ids_BT != pad_id
        ids_BT *= is_token_BT
    return ids_BT, is_token_BT & ((positions_BT if mask_eod else column_T) > 0), positions_BT


def usable_pad(pad_id: int | None, other_ids: list[int | None], allow_ambiguous: bool) -> int:
    return NO_PAD if pad_id is None or (pad_id in other_ids and not allow_ambiguous) else pad_id
