"""`generate`: continue a text, or chat, with a trained model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rayapp.cluster.local import LocalCluster
from rayapp.data.chat.setup import load_encoder
from rayapp.data.chat.shapes import Dialogue
from rayapp.data.chat.turns import read_turns, turn, with_calls_linked
from rayapp.data.read.formats import Unreadable
from rayapp.data.tokenize import tokenizer
from rayapp.errors import TooFewGpus, UserError
from rayapp.imports import quick_imports
from rayapp.pipeline.inputs import storage_faults_explained
from rayapp.recipe import Model
from rayapp.recipe.schema import Cluster
from rayapp.runs.folder import locate_model, was_pretrained

Prompt = str | Sequence[Mapping[str, Any]]


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt = "",
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    trust_remote_code: bool = False,
    chat: bool | None = None,
    system: str | None = None,
) -> str:
    """The text that follows the prompt. `model` is a run's folder, a model's folder or a hub name.

    A model with a chat template replies to the prompt, which may be a list of messages, unless `chat` is
    False or it is a run of pretraining. A temperature of 0 always takes the likeliest token.
    """
    chat = True if chat is None and not isinstance(prompt, str) else chat
    writer = Writer(model, max_new_tokens, temperature, top_p, seed, trust_remote_code, chat, system)
    return writer.write(prompt)


class Writer:
    """A loaded model, for several prompts."""

    @storage_faults_explained()
    def __init__(
        self,
        model: str | os.PathLike[str],
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
        trust_remote_code: bool,
        chat: bool | None,
        system: str | None,
    ) -> None:
        if not (max_new_tokens >= 1 and temperature >= 0 and 0 < top_p <= 1):
            raise UserError(
                "max_new_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and up to 1."
            )
        location = locate_model(os.fspath(model))
        with quick_imports():
            from rayapp.generation.generate import Sampling
            from rayapp.models import build, config
            from rayapp.objectives.probes import require_causal
        build.silence_transformers()
        settings = config.from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
        config.require_writer(settings, os.fspath(model))
        has_template = bool(tokenizer.load_pretrained(location, trust_remote_code).chat_template)
        if chat is None:
            chat = bool(system) or (has_template and not was_pretrained(location))
        if chat and not has_template:
            raise UserError(f"{model} has no chat template, so it can only continue a text.")
        if system and not chat:
            raise UserError("A system message is for a chat, and not for a text to continue.")
        self.chats, self._encoder = chat, load_encoder(location, trust_remote_code, chat)
        self._opening = [turn("system", system)] if system else []
        self._sampling = Sampling(max_new_tokens, float(temperature), top_p, seed)
        self._model = _load(location, trust_remote_code)
        require_causal(self._model, os.fspath(model))

    def write(self, prompt: Prompt) -> str:
        from rayapp.generation.generate import write_after

        if not self.chats:
            if not isinstance(prompt, str):
                raise UserError("A list of messages is for a chat, and is not a text to continue.")
            return write_after(self._model, self._encoder, prompt, self._sampling)
        messages = [turn("user", prompt)] if isinstance(prompt, str) else list(prompt)
        try:
            if not messages:
                raise Unreadable("it has no message")
            turns = with_calls_linked(self._opening + read_turns(messages, "prompt"))
            return write_after(self._model, self._encoder, Dialogue(turns, len(turns), None), self._sampling)
        except Unreadable as error:
            raise UserError(f"Cannot reply to this prompt: {error}.") from None


def _load(location: str, trust_remote_code: bool) -> Any:
    """On the least used GPU, or on as many as it takes, or else on the CPU."""
    import torch

    from rayapp.models import inference
    from rayapp.training import hardware

    names = LocalCluster(Cluster()).devices()  # Before CUDA starts, which it gives the order of the GPUs.
    names = names if torch.accelerator.is_available() else ["cpu"]
    model, count = inference.load_on_cpu(location, trust_remote_code), 1
    while count <= len(names):
        for name in names[:count]:
            hardware.require_kernels(torch.device(name))
        try:
            return inference.place(model, names[:count], None)
        except TooFewGpus as error:
            count = error.needed
    return inference.place(model, ["cpu"], None)
