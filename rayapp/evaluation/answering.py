"""One line in reply to each prompt, a batch at a time."""

import itertools
from typing import Any

import numpy as np
import torch

from rayapp.evaluation.squad import Prompt
from rayapp.generation.decoding import Decoder, Prefixes, shares_prefixes
from rayapp.generation.sampling import Filters, choose
from rayapp.models.build import stop_ids
from rayapp.models.positions import ScaledRotary, shiftable_columns
from rayapp.recipe.evaluation import Squad


class Answerer:
    def __init__(self, model: Any, tokenizer: Any, settings: Squad) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._stops = stop_ids(model, [tokenizer.eos_token_id])
        self._temperature = settings.temperature if settings.do_sample else 0
        self._filters = Filters(max(tokenizer.get_vocab().values()) + 1, settings.top_k or 0, settings.top_p)
        self._shares = shares_prefixes(model)
        self._columns, self._short = shiftable_columns(model.config), ScaledRotary(model).short_length

    @torch.inference_mode()
    def __call__(self, prompts: list[Prompt]) -> list[tuple[str, str]]:
        """Those of one passage are neighbours."""
        longest, most_new = max(len(one.ids) for one in prompts), max(one.most_new for one in prompts)
        if not self._shares or longest > self._short or longest + most_new > self._columns:
            return [pair for one in prompts for pair in self._answer(Decoder(self._model, [one.ids]), [one])]
        passages = itertools.groupby(prompts, lambda one: one.passage)
        prefixes = Prefixes(self._model, [[one.ids for one in same] for _, same in passages])
        size, answers = self._settings.batch_size, []
        for start in range(0, len(prompts), size):
            some = slice(start, start + size)
            answers += self._answer(prefixes.decoder(some), prompts[some])
        return answers

    def _answer(self, decoder: Decoder, prompts: list[Prompt]) -> list[tuple[str, str]]:
        streams = [np.random.default_rng(one.key) for one in prompts]
        written: list[list[int]] = [[] for _ in prompts]
        texts, growing = [""] * len(prompts), list(range(len(prompts)))
        while True:
            draws_R = np.array([streams[row].random() for row in growing])
            chosen = choose(decoder, draws_R, self._temperature, self._filters)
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
