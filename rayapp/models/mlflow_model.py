"""The module that MLflow loads to serve a model. It is copied into exports, so it cannot import rayapp."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig


class MlflowModel:
    def __init__(self, folder: str, turn_ends: list[int], context: int | None) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._turn_ends, self._context = turn_ends, context
        config = AutoConfig.from_pretrained(folder)
        # A model with a vision tower has a class that AutoModelForCausalLM may not know.
        own = next((name for name in config.architectures or () if "ConditionalGeneration" in name), None)
        self._model = (getattr(transformers, own) if own else AutoModelForCausalLM).from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,
            generation_config=GenerationConfig(),  # Only the folder's stop tokens are used.
        )
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")
        file, text = Path(folder, "generation_config.json"), config.get_text_config()
        stored = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        stops = getattr(text, "eos_token_id", None) if stored is None else stored
        self._stops = stops if isinstance(stops, list) else [stops] * (stops is not None)
        self._unknown = list(range(max(self._tokenizer.get_vocab().values()) + 1, text.vocab_size))

    def predict(self, prompts: Any, params: dict[str, Any]) -> list[str]:
        """MLflow hands over a table of one column, and fills in the parameters' defaults."""
        return [self._generate(prompt, **params) for prompt in prompts.iloc[:, 0]]

    def _generate(self, prompt: str, max_new_tokens: int, temperature: float, chat: bool) -> str:
        tokenizer = self._tokenizer
        end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if chat := chat and bool(tokenizer.chat_template):
            turns = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            # In training, the space that ends a header such as "assistant: " is the reply's.
            ids = tokenizer.encode(prompt.removesuffix(" "), add_special_tokens=False)
        else:
            ids = tokenizer.encode(prompt, split_special_tokens=True)
            ids = ids[: len(ids) - (ids[-1:] == [end_id])] or [end_id]
        if self._context and len(ids) >= self._context:
            raise ValueError(
                f"The prompt has {len(ids):,} tokens, and the model's context is {self._context:,}."
            )
        stops = [end_id, *self._stops, *self._turn_ends * chat]
        inputs = torch.tensor([ids], device=self._model.device)
        new = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=int(min(max_new_tokens, (self._context or math.inf) - len(ids))),
            eos_token_id=stops,
            pad_token_id=end_id,
            suppress_tokens=self._unknown or None,
            do_sample=bool(temperature),
            **({"temperature": float(temperature), "top_k": 0} if temperature else {}),
        )[0, len(ids) :].tolist()
        written = ids + new[: len(new) - (new[-1] in stops)]
        # Decoded together, since a token's leading space depends on what precedes it.
        whole, start = (tokenizer.decode(part, skip_special_tokens=True) for part in (written, ids))
        return whole[len(start) :].removeprefix(" " if chat and prompt.endswith(" ") else "")


def _load_pyfunc(folder: str, model_config: dict[str, Any]) -> MlflowModel:
    return MlflowModel(folder, **model_config)
