"""What a run needs of its workers, found without weights, data or a GPU."""
