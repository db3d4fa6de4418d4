from rayapp.pipeline.check import check

__all__ = ["check"]
