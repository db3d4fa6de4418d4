"""Curation: documents are measured once, and a rule is a selection by those signals. See docs/curation.md."""
