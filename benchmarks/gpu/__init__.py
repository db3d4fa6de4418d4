"""Check, race and profile rayapp on one GPU, with no Ray and no download."""
