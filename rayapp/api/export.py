from rayapp.pipeline.export import export

__all__ = ["export"]
