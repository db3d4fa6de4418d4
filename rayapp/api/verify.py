from rayapp.pipeline.verify import verify

__all__ = ["verify"]
