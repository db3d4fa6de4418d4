"""What MLflow runs to serve a model. It is copied into each export, and so imports nothing of rayapp."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Served:
    def __init__(self, folder: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, use_kernels=False
        )
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def predict(self, prompts: Any, params: dict[str, Any]) -> list[str]:
        """MLflow hands over a table of one column, and fills in the parameters' defaults."""
        return [self._write(prompt, **params) for prompt in prompts.iloc[:, 0]]

    def _write(self, prompt: str, max_new_tokens: int, temperature: float, chat: bool) -> str:
        tokenizer = self._tokenizer
        if chat := chat and bool(tokenizer.chat_template):
            turns = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer.encode(prompt, split_special_tokens=True) or [tokenizer.eos_token_id]
        inputs = torch.tensor([ids], device=self._model.device)
        written = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=int(max_new_tokens),
            do_sample=bool(temperature),
            **({"temperature": float(temperature), "top_k": 0} if temperature else {}),
        )[0].tolist()
        # Decoded together, since a token's leading space depends on what precedes it.
        whole, start = (tokenizer.decode(part, skip_special_tokens=True) for part in (written, ids))
        return whole[len(start) :]


def _load_pyfunc(folder: str) -> Served:
    return Served(folder)
