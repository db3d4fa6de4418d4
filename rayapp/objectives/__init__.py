"""Losses. An objective is a module that holds the model and returns a micro-batch's summed loss."""
