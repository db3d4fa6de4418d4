from rayapp.pipeline.train import train

__all__ = ["train"]
