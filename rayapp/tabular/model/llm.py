"""Generates and scores text with the model of a `model_type: llm` config."""

from typing import Any

import numpy as np
import torch

from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models import build, inference
from rayapp.models.config import context_length
from rayapp.models.positions import ScaledRotary
from rayapp.tabular.config.schema import Generation, LlmConfig
from rayapp.tabular.data.prompts import sft_example
from rayapp.tabular.model_folder import ModelFolder


def load_llm(folder: ModelFolder, config: LlmConfig) -> Any:
    model = inference.load_on_cpu(folder.whole_llm(config), trust_remote_code=False)
    if not (config.adapter and config.trainer.type == "finetune"):
        return model
    from rayapp.models.adapters import merge_adapter

    return merge_adapter(model, folder.llm_weights)


class LlmRunner:
    def __init__(self, folder: ModelFolder, config: LlmConfig, device: str) -> None:
        self._model = load_llm(folder, config).eval().to(device)
        self._encoder = load_encoder(folder.whole_llm(config), trust_remote_code=False)
        self._context = context_length(self._model.config)[1] or 1 << 20
        self._limit = min(self._context, config.preprocessing.global_max_sequence_length or self._context)
        self.stop_ids = build.stop_ids(self._model, self._encoder.tokenizer.stop_ids)
        self._rotary = ScaledRotary(self._model)
        self._generator = Generator(self._model)

    def decode(self, ids: list[int]) -> str:
        return self._encoder.reference.decode(ids)

    def tokenize(self, prompts: Any, targets: Any) -> list[TokenSequence]:
        """Tokenize prompts and targets as training does. A target may be None."""
        marked = [self._encoder.mark(sft_example(*pair)) for pair in zip(prompts, targets, strict=True)]
        return list(map(TokenSequence.of, self._encoder.encode(marked)))

    @torch.no_grad()
    def log_probabilities(self, sequence: TokenSequence) -> np.ndarray:
        """The log-probability of each target token. A long sequence loses the start of its prompt."""
        sequence = sequence.until(sequence.prompt_length + self._limit - 1)
        ids = torch.from_numpy(sequence.ids[-self._limit :].astype(np.int64)).to(self._model.device)
        count = int(sequence.trained.sum())
        with self._rotary.of(np.full((1, len(ids) - 1), len(ids))):
            logits = self._model(ids[None, :-1], logits_to_keep=count, use_cache=False).logits[0, -count:]
        return logits.float().log_softmax(1).gather(1, ids[-count:, None])[:, 0].cpu().numpy()

    def generate(self, prompts: Any, settings: Generation, seeds: list[int]) -> list[TokenSequence]:
        """Each prompt followed by its completion, the stop token included."""
        new = min(settings.max_new_tokens, self._context // 2)
        max_prompt = min(self._limit, self._context - new)
        starts = [one.ids[-max_prompt:] for one in self.tokenize(prompts, [None] * len(prompts))]
        requests = [Request(start, new, seed) for start, seed in zip(starts, seeds, strict=True)]
        temperature = settings.temperature if settings.do_sample else 0
        options = settings.model_dump(include={"top_k", "top_p", "repetition_penalty", "num_beams"})
        sampling = Sampling(self.stop_ids, self._encoder.tokenizer.vocab_size, temperature, **options)
        completions = self._generator.generate(requests, sampling)
        return [TokenSequence.continuing(start, ids) for start, ids in zip(starts, completions, strict=True)]
