"""Conversations: from a record of any shape to token ids and the mask of those that are trained."""
