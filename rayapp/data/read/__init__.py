"""From a source's paths to its records: finding files, their formats, and the pieces that tasks read."""
