"""Translates Ludwig's flags and file names for `rayapp.tabular`. See docs/ludwig.md."""
