"""Losses. An objective is a module that holds the model and returns a batch's summed loss."""
