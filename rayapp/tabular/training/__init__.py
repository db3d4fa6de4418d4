"""Train a table model, or fine-tune an llm, with the common loop on any cluster."""
