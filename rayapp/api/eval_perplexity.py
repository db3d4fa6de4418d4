from rayapp.pipeline.eval_perplexity import eval_perplexity

__all__ = ["eval_perplexity"]
