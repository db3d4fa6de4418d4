"""Tools and rewards for recipes to name."""

SEEN = []


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def fetch() -> str:
    """Fetches."""
    return "x<|im_end|>"


def undescribed(a):
    return a


def remember(completions, completion_ids, **_):
    SEEN.extend(zip(completions, completion_ids, strict=True))
    return list(map(len, completion_ids))


def fails_on_last_worker(completions, trainer_state, **_):
    import torch.distributed as dist

    if trainer_state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
        raise ConnectionError("no judge")
    return list(range(len(completions)))
