"""From text to token ids: stored tokenizers, and their encoders of documents and of conversations."""
