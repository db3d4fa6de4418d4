"""Getting tokens out of a model."""
