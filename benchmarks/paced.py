"""`python -m benchmarks.paced PACE_FILE train|sweep …`: rayapp, pausing after each step for the seconds in a file.

A tiny model would otherwise finish before anything could happen to its cluster.
"""

import sys
import time
from pathlib import Path
from typing import Any

from rayapp.cli import main
from rayapp.pipeline import fitting, trials
from rayapp.training import job

if __name__ == "__main__":
    pace_file = sys.argv.pop(1)

    def paced(assignment: job.TrainingJob, own: Any) -> Any:
        post = own.post

        def post_and_pause(event: Any) -> None:
            post(event)
            if hasattr(event, "loss"):
                time.sleep(float(Path(pace_file).read_text() or 0))

        own.post = post_and_pause
        return job.work(assignment, own)

    def paced_trial(*arguments: Any) -> Any:
        """In the trial's own process."""
        fitting.work = paced
        return fitting.fit(*arguments)

    fitting.work, trials.fit = paced, paced_trial
    main()
