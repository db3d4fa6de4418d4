from rayapp.pipeline.sweep import sweep

__all__ = ["sweep"]
