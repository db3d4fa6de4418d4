"""Fetch the few hub files that some tests use. Without them those tests skip."""

from huggingface_hub import snapshot_download

TOKENIZER_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]

for name in (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
):
    snapshot_download(name, allow_patterns=TOKENIZER_FILES)
snapshot_download("distilbert/distilgpt2", allow_patterns=[*TOKENIZER_FILES, "model.safetensors"])
