"""One line in reply to each prompt, a batch at a time."""

import itertools
from typing import Any

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rayapp.evaluation.squad import Prompt
from rayapp.models.build import stop_ids
from rayapp.models.decoding import Decoder, Prefixes, Rereader, shares_prefixes
from rayapp.models.sampling import choose
from rayapp.recipe.evaluation import Squad


class Answerer:
    def __init__(self, model: Any, tokenizer: Any, settings: Squad) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._stops = stop_ids(model, [tokenizer.eos_token_id])
        self._known = max(tokenizer.get_vocab().values()) + 1  # A vocabulary may be padded for speed.
        self._batched = shares_prefixes(model)

    @torch.inference_mode()
    def __call__(self, prompts: list[Prompt]) -> list[tuple[str, str]]:
        """Those of one passage are neighbours."""
        if not self._batched:
            return [pair for one in prompts for pair in self._answer(Rereader(self._model, one.ids), [one])]
        passages = itertools.groupby(prompts, lambda one: one.passage)
        prefixes = Prefixes(self._model, [[one.ids for one in same] for _, same in passages])
        size, answers = self._settings.batch_size, []
        for start in range(0, len(prompts), size):
            some = slice(start, start + size)
            answers += self._answer(prefixes.decoder(some), prompts[some])
        return answers

    def _answer(self, decoder: Decoder | Rereader, prompts: list[Prompt]) -> list[tuple[str, str]]:
        streams = [np.random.default_rng(one.key) for one in prompts]
        written: list[list[int]] = [[] for _ in prompts]
        texts, growing = [""] * len(prompts), list(range(len(prompts)))
        while True:
            chosen = self._choose(decoder.logits_RV[:, : self._known], [streams[row] for row in growing])
            going = []
            for place, (row, token) in enumerate(zip(growing, chosen.tolist(), strict=True)):
                if token not in self._stops:
                    written[row].append(token)
                    texts[row] = self._tokenizer.decode(written[row], skip_special_tokens=True).lstrip()
                    if "\n" not in texts[row] and len(written[row]) < prompts[row].most_new:
                        going.append(place)
            if not going:
                lines = (text.partition("\n")[0].rstrip() for text in texts)
                return [(one.id, line) for one, line in zip(prompts, lines, strict=True)]
            if len(going) < len(growing):
                growing = [growing[place] for place in going]
                decoder.keep(np.array(going))
            decoder.advance(chosen[going])

    def _choose(self, logits_RV: torch.Tensor, streams: list[np.random.Generator]) -> np.ndarray:
        settings = self._settings
        if not settings.do_sample:
            return logits_RV.argmax(1).cpu().numpy()
        logits_RV = logits_RV.float() / settings.temperature
        if settings.top_k:
            logits_RV = TopKLogitsWarper(settings.top_k)(None, logits_RV)
        if settings.top_p < 1:
            logits_RV = TopPLogitsWarper(settings.top_p)(None, logits_RV)
        return choose(logits_RV, np.array([stream.random() for stream in streams]), 1.0)
