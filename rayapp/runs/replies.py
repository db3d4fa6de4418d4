"""samples/replies-STEP.jsonl: what the model of a step replied to the prompts of `train.samples`."""

import json
import re
from collections.abc import Sequence

from rayapp import storage
from rayapp.runs.folder import RunFolder

# JSON allows these in a string, but many readers end a line at them, and a young model writes anything.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def record_replies(run: RunFolder, step: int, prompts: Sequence[object], completions: Sequence[str]) -> None:
    lines = (
        json.dumps({"prompt": prompt, "completion": completion}, ensure_ascii=False).translate(_LINE_BREAKS)
        + "\n"
        for prompt, completion in zip(prompts, completions, strict=True)
    )
    storage.write_bytes(run.path("samples", f"replies-{step:08d}.jsonl"), "".join(lines).encode())


def remove_replies(run: RunFolder, taken: int) -> None:
    """Removes those of steps that will be taken again, perhaps differently. With no step taken, that is all."""
    for name in storage.list_names(run.path("samples")):
        if (found := re.fullmatch(r"replies-(\d+)\.jsonl", name)) and (not taken or int(found[1]) > taken):
            storage.remove(run.path("samples", name))
