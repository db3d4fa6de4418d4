"""From a record of any shape to rendered text, with the spans of it that are trained."""
