"""Generates and scores text with the model of a `model_type: llm` config."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rayapp.data.permutation import key_of
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models import build
from rayapp.models.config import context_length
from rayapp.models.positions import ScaledRotary
from rayapp.tabular.config.schema import Generation, LlmConfig
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.tokens import sft_example
from rayapp.tabular.evaluation.outputs import MetricInputs
from rayapp.tabular.model.pretrained import load_llm
from rayapp.tabular.model_folder import ModelFolder


class LlmPredictor:
    def __init__(self, folder: ModelFolder, device: str, generation: Generation | None = None) -> None:
        config = folder.config()
        assert isinstance(config, LlmConfig)
        self._input, self._output = (feature.name for feature in config.features)
        self._generation, self._seed = generation or config.generation, folder.seed()
        self._model = load_llm(folder, config).eval().to(device)
        self._encoder = load_encoder(folder.llm_without_adapter(config), trust_remote_code=False)
        self._context = context_length(self._model.config)[1] or 1 << 20
        self._limit = min(self._context, config.preprocessing.global_max_sequence_length or self._context)
        self._stop_ids = build.stop_ids(self._model, self._encoder.tokenizer.stop_ids)
        self._rotary = ScaledRotary(self._model)
        self._generator = Generator(self._model)

    def predict(self, rows: Rows) -> tuple[pa.Table, dict[str, MetricInputs]]:
        """The prediction columns of one batch, and its metric inputs if it has targets."""
        sequences, decode = self._generate(rows), self._encoder.reference.decode
        log_probs = list(map(self._log_probabilities, sequences))
        generated = [
            [token for token in one.ids[one.trained].tolist() if token not in self._stop_ids]
            for one in sequences
        ]
        tokens = [[decode([token]) for token in ids] for ids in generated]
        probabilities = [np.exp(log[: len(ids)]) for log, ids in zip(log_probs, generated, strict=True)]
        responses = [decode(ids).strip() for ids in generated]
        columns = {
            f"{self._output}_predictions": pa.array(tokens, pa.list_(pa.string())),
            f"{self._output}_probabilities": pa.array(probabilities, pa.list_(pa.float32())),
            f"{self._output}_probability": pa.array([log.sum() for log in log_probs], pa.float32()),
            f"{self._output}_response": pa.array(responses, pa.string()),
        }
        return pa.table(columns), self.score(rows, responses) if self._output in rows.columns else {}

    def score(self, rows: Rows, responses: list[str] | None = None) -> dict[str, MetricInputs]:
        """The loss on each row's target and, with `responses`, how many of its tokens they match."""
        targets = self._tokenize(rows, rows.columns[self._output])
        log_probs = list(map(self._log_probabilities, targets))
        arrays = {"loss": [-one.sum() for one in log_probs], "terms": list(map(len, log_probs))}
        if responses:  # They are tokenized as the targets are, so that equal texts are equal tokens.
            wanted = [one.ids[one.trained] for one in targets]
            given = [one.ids[one.trained] for one in self._tokenize(rows, responses)]
            arrays["right"] = [sum(map(np.equal, *pair)) for pair in zip(wanted, given, strict=True)]
            arrays["length"] = list(map(len, wanted))
        return {self._output: {key: np.array(values)[rows.scored] for key, values in arrays.items()}}

    def _tokenize(self, rows: Rows, completions: Any) -> list[TokenSequence]:
        """Tokenize each row's prompt and its completion, which may be None, as training does."""
        examples = map(sft_example, rows.columns[self._input], completions)
        return list(map(TokenSequence.of, self._encoder.encode(list(map(self._encoder.mark, examples)))))

    @torch.no_grad()
    def _log_probabilities(self, sequence: TokenSequence) -> np.ndarray:
        """The log-probability of each target token. A long sequence loses the start of its prompt."""
        sequence = sequence.until(sequence.prompt_length + self._limit - 1)
        ids = torch.from_numpy(sequence.ids[-self._limit :].astype(np.int64)).to(self._model.device)
        count = int(sequence.trained.sum())
        with self._rotary.of(np.full((1, len(ids) - 1), len(ids))):
            logits = self._model(ids[None, :-1], logits_to_keep=count, use_cache=False).logits[0, -count:]
        return logits.float().log_softmax(1).gather(1, ids[-count:, None])[:, 0].cpu().numpy()

    def _generate(self, rows: Rows) -> list[TokenSequence]:
        """Each prompt followed by its completion, the stop token included."""
        settings, seeds = self._generation, [key_of(self._seed, int(row)) for row in rows.numbers]
        new = min(settings.max_new_tokens, self._context // 2)
        max_prompt = min(self._limit, self._context - new)
        starts = [one.ids[-max_prompt:] for one in self._tokenize(rows, [None] * len(rows))]
        requests = [Request(start, new, seed) for start, seed in zip(starts, seeds, strict=True)]
        temperature = settings.temperature if settings.do_sample else 0
        options = settings.model_dump(include={"top_k", "top_p", "repetition_penalty", "num_beams"})
        sampling = Sampling(self._stop_ids, self._encoder.tokenizer.vocab_size, temperature, **options)
        completions = self._generator.generate(requests, sampling)
        return [TokenSequence.continuing(start, ids) for start, ids in zip(starts, completions, strict=True)]
