"""The run folder: what it holds, and which recipes may continue it. No Ray and no torch."""
