from rayapp.pipeline.report import report

__all__ = ["report"]
