"""From files to the batch of each step, one sub-package for each stage. No Ray and no torch."""
