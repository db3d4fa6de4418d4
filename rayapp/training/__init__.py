"""The one loop and what it uses. It needs torch.distributed and never Ray."""
