from rayapp.pipeline.prepare import prepare

__all__ = ["prepare"]
