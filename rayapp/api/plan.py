from rayapp.pipeline.plan import plan

__all__ = ["plan"]
