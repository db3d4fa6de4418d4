"""Getting tokens out of a model. The entry point is `generator.Generator`, and `text` wraps it for strings."""
