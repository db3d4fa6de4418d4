"""`generate`: load a trained model, and continue a text or chat with it."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rayapp.cluster.local import LocalCluster
from rayapp.data.permutation import key_of
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import TooFewGpus, UserError
from rayapp.generation.request import require_valid_options
from rayapp.imports import quick_imports
from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.locating import resolve_model
from rayapp.pipeline.scratch import scratch_scope
from rayapp.recipe import Model
from rayapp.recipe.cluster import Cluster
from rayapp.reporting.text import printable
from rayapp.runs.model_names import was_pretrained


class Writer:
    """A model that stays loaded for several prompts."""

    @storage_errors_explained()
    @scratch_scope()
    def __init__(
        self,
        model: str | os.PathLike[str],
        max_new_tokens: int = 100,
        temperature: float = 0.8,
        top_p: float = 0.95,
        seed: int = 0,
        trust_remote_code: bool = False,
        chat: bool | None = None,
        system: str | None = None,
        stop: str | Sequence[str] = (),
    ) -> None:
        require_valid_options(max_new_tokens, temperature, top_p)
        stops = list(filter(None, [stop] if isinstance(stop, str) else stop))
        self._options = [key_of(seed, "generate")], max_new_tokens, temperature, top_p, stops
        location = resolve_model(name := os.fspath(model), trust_remote_code, _on_stderr)
        with quick_imports():
            from rayapp.generation.text import TextGenerator
            from rayapp.models import build, config
            from rayapp.objectives.model_checks import require_causal
        build.silence_transformers()
        settings = config.from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
        config.require_generative(settings, name)
        if system and chat is False:
            raise UserError("A system message is for a chat, and not for a text to continue.")
        must_chat = bool(chat or system)
        may_chat = must_chat or (chat is None and not was_pretrained(name))
        encoder = load_encoder(location, trust_remote_code, may_chat)
        self.chats = bool(encoder.tokenizer.chat)
        if must_chat and not self.chats:
            raise UserError(f"{name} has no chat template, so it can only continue a text.")
        loaded = _load(location, trust_remote_code)
        require_causal(loaded, name)
        self._generator = TextGenerator(loaded, encoder, system)

    def write(self, prompt: str | Sequence[Mapping[str, Any]]) -> str:
        if not (self.chats or isinstance(prompt, str)):
            raise UserError("A list of messages is for a chat, and is not a text to continue.")
        if self.chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return self._generator.generate([prompt], *self._options)[0]


def _on_stderr(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _load(location: str, trust_remote_code: bool) -> Any:
    """Load the model on the least used GPU, or on as many as it needs, or else on the CPU."""
    import torch

    from rayapp.models import inference
    from rayapp.training import hardware

    names = LocalCluster(Cluster()).devices()  # It sets the order of the GPUs, so CUDA starts after it.
    names = names if torch.accelerator.is_available() else ["cpu"]
    model, count = inference.load_on_cpu(location, trust_remote_code), 1
    while count <= len(names):
        for name in names[:count]:
            hardware.require_kernels(torch.device(name))
        try:
            return inference.to_devices(model, names[:count], None)
        except TooFewGpus as error:
            count = error.needed
    return inference.to_devices(model, ["cpu"], None)
