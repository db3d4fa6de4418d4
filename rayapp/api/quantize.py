from rayapp.pipeline.quantize import quantize

__all__ = ["quantize"]
