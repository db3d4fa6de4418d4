"""Scores texts with a Hugging Face model for sequence classification."""

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from rayapp import storage
from rayapp.data.tokenize.tokenizer import explain_load_failure, load_pretrained
from rayapp.errors import UserError, first_few
from rayapp.models.build import silence_transformers

MOST_TOKENS = 512
_MOST_CHARS = 16 * MOST_TOKENS
_TOKENS_IN_A_BATCH = 1 << 14


class TextClassifier:
    def __init__(self, location: str, label: int | None, device: torch.device, dtype: torch.dtype) -> None:
        """The score is the probability of `label`, or without one the model's only output."""
        silence_transformers()
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                storage.local_copy(location),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot load the classifier {location}: {explain_load_failure(error)}") from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"The classifier {location} lacks the weights {first_few(missing)}.")
        self._model, self._label, self._device = model.to(device).eval(), label, device
        self._tokenizer = load_pretrained(location, False)
        positions = getattr(model.config, "max_position_embeddings", None) or MOST_TOKENS
        self._length = min(MOST_TOKENS, self._tokenizer.model_max_length, positions)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> np.ndarray:
        """Each text is judged by its beginning."""
        rows = self._tokenizer(
            [one[:_MOST_CHARS] or " " for one in texts], truncation=True, max_length=self._length
        )["input_ids"]
        pad_id, scores = self._model.config.get_text_config().pad_token_id, np.zeros(len(texts), np.float32)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while order and (width := len(rows[order[0]])):
            # A decoder finds its last token by the padding, so one without a pad id takes one text at a time.
            count = 1 if pad_id is None else max(1, _TOKENS_IN_A_BATCH // width)
            chosen, order = order[:count], order[count:]
            ids = torch.tensor([rows[index] + [pad_id] * (width - len(rows[index])) for index in chosen])
            mask = torch.arange(width) < torch.tensor([len(rows[index]) for index in chosen])[:, None]
            logits = self._model(
                input_ids=ids.to(self._device), attention_mask=mask.long().to(self._device)
            ).logits
            scores[chosen] = self._score(logits.float()).cpu().numpy()
        return scores

    def _score(self, logits: torch.Tensor) -> torch.Tensor:
        if self._label is None:
            return logits[:, 0]
        independent = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self._label]
