"""Which trials to run, when to stop them, and what came of them. No Ray and no torch."""
