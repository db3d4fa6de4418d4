"""Training and running declarative models with the one loop, on any cluster. Not part of the public API."""
