from rayapp.pipeline.generate import generate

__all__ = ["generate"]
