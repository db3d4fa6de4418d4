from rayapp.pipeline.eval_squad import eval_squad

__all__ = ["eval_squad"]
