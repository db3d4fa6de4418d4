from rayapp.pipeline.peek import peek

__all__ = ["peek"]
