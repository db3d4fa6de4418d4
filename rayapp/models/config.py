"""Loads a recipe's model config and checks it against the tokenizer and the data. Needs no torch."""

import copy
import inspect
import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_MODELS
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_MODELS,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as SCORING_MODELS,
)

from rayapp import storage
from rayapp.data.adapter_folders import INDEX, WEIGHTS, adapter_config, base_of
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError, brief
from rayapp.models.config_keys import changed_config, text_keys
from rayapp.models.kernels import without_hub_kernels
from rayapp.models.metadata import adapter_shapes, cannot_load, layer_configs
from rayapp.recipe import Model, Recipe
from rayapp.recipe.model import OWN_ATTENTIONS
from rayapp.recipe.section import suggestion, unknown_key

_CONTEXT_KEYS = ("n_positions", "max_position_embeddings", "max_seq_len", "max_target_positions")
_ENCODER_HEAD = re.compile("For(MaskedLM|PreTraining|QuestionAnswering|TokenClassification|MultipleChoice)$")
_VOCABULARY_WEIGHT = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
NO_POSITIONS = "rayapp_no_position_embeddings"
_DERIVED_KEYS = {"rope_theta", "rope_scaling", "torch_dtype", "attn_implementation"}


def config_of(model: Model) -> Any:
    return _from_architecture(model) if model.architecture else from_pretrained(model)


def load_config(recipe: Recipe) -> Any:
    model, length = recipe.model, recipe.data.sequence_length
    config = config_of(model)
    if is_quantized(config):
        raise UserError(
            f"{model.pretrained} is quantized and cannot be trained. Start from its float original."
        )
    key, context = context_length(config)
    if context and length > context:
        section = "architecture" if model.architecture and key not in model.config else "config"
        # Learnt position embeddings cannot grow.
        can_grow = model.architecture or getattr(config.get_text_config(), "rope_parameters", None)
        raise UserError(
            f"data.sequence_length is {length:,}, but the model's context is {context:,} tokens. "
            f"Lower it{f', or raise model.{section}.{key}' if can_grow else ''}."
        )
    window = min(getattr(layer, "sliding_window", None) or length for layer in layer_configs(config))
    if recipe.data.resets.attention and not recipe.data.resets.positions and window < length:
        raise UserError(
            "data.reset_attention_mask alone would replace this model's sliding window. Set reset_position_ids too."
        )
    if not model.position_embeddings:
        setattr(config, NO_POSITIONS, True)
    if not recipe.train.spec.reward_head:
        require_language_model(config, model.pretrained)
    elif config.model_type not in SCORING_MODELS:
        raise UserError(
            f"train.objective: transformers cannot give a {config.model_type} model a reward head."
        )
    elif not (is_reward_model(config) and config.num_labels == 1):
        config.architectures, config.num_labels = [SCORING_MODELS[config.model_type]], 1
    return config


def is_reward_model(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def is_multimodal(config: Any) -> bool:
    """Whether the model is loaded with its vision tower."""
    kind = config.model_type
    if kind not in IMAGE_MODELS or "text_config" not in config.sub_configs:
        return False
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return False
    return kind not in CAUSAL_MODELS or IMAGE_MODELS[kind] in (config.architectures or ())


def is_quantized(config: Any) -> bool:
    return bool(getattr(config, "quantization_config", None))


def require_generative(config: Any, name: str) -> None:
    """Refuses a model that cannot generate. transformers would silently give an encoder a causal head."""
    require_language_model(config, name)
    kinds = config.architectures or [config.model_type]
    if config.is_encoder_decoder or all(map(_ENCODER_HEAD.search, kinds)):
        raise UserError(f"{name} is a {kinds[0]}, and not a causal language model that can generate text.")


def require_language_model(config: Any, name: str | None) -> None:
    if is_reward_model(config):
        raise UserError(f"{name} is a reward model, which scores text and cannot write any.")


def load_reward_config(name: str, trust_remote_code: bool) -> Any:
    config = from_pretrained(Model(pretrained=name, trust_remote_code=trust_remote_code))
    if not (is_reward_model(config) and config.num_labels == 1):
        raise UserError(f"train.grpo.rewards: {name} is no reward model. train.objective=reward makes one.")
    return config


def teacher_of(recipe: Recipe) -> Model:
    """The teacher runs with the student's attention and trust, and none of its other settings."""
    trust, attention = recipe.model.trust_remote_code, recipe.model.attention
    return Model(pretrained=recipe.train.teacher, trust_remote_code=trust, attention=attention)


def load_teacher_config(recipe: Recipe) -> Any:
    name, length = str(recipe.train.teacher), recipe.data.sequence_length
    try:
        config = from_pretrained(teacher_of(recipe))
        require_generative(config, name)
    except UserError as error:
        raise UserError(f"train.distill.teacher: {error}") from None
    if is_quantized(config):
        raise UserError(f"train.distill.teacher: {name} is quantized. Name its float original.")
    if (context := context_length(config)[1]) and length > context:
        raise UserError(
            f"data.sequence_length is {length:,}, but the teacher's context is {context:,} tokens. Lower it."
        )
    return config


def context_length(config: Any) -> tuple[str, int | None]:
    """The key that limits a row's length, and the limit if there is one, with any scaling of RoPE."""
    text = config.get_text_config()
    limits = ((key, getattr(text, key, None)) for key in _CONTEXT_KEYS)
    key, limit = next((one for one in limits if isinstance(one[1], int) and one[1] > 0), ("", None))
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [one for one in rope.values() if isinstance(one, dict)]
    return key, limit and max(_scaled_context(limit, one) for one in by_layer_type or [rope])


def _scaled_context(stated: int, rope: dict[str, Any]) -> int:
    original, kind = rope.get("original_max_position_embeddings") or stated, rope.get("rope_type")
    scaled = kind in ("linear", "dynamic", "yarn") or (kind in ("llama3", "longrope") and stated <= original)
    return max(stated, int(original * (rope.get("factor") or 1))) if scaled else stated


def require_vocab_fits(config: Any, model: Model, tokenizer_size: int) -> None:
    vocab_size = config.get_text_config().vocab_size
    if has_own_vocab_size(model) and tokenizer_size > vocab_size:
        remedy = (
            "Use a tokenizer that fits the model, or resize its embeddings"
            if model.pretrained
            else "Remove vocab_size to have it follow"
        )
        raise UserError(
            f"The tokenizer has {tokenizer_size:,} tokens, but the model's vocab_size is {vocab_size:,}. {remedy}."
        )


def needed_embeddings(tokenizer: Any) -> int:
    """The vocabulary size less any special tokens at its end, which text never produces."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    around = [*tokenizer.encode("a"), tokenizer.eos_token_id or 0]
    return max(*around, *(set(tokenizer.get_vocab().values()) - special)) + 1


def config_for_tokenizer(recipe: Recipe, tokenizer: StoredTokenizer) -> Any:
    """A model that starts from scratch takes its vocabulary and special ids from the tokenizer."""
    config = load_config(recipe)
    text = config.get_text_config()
    if recipe.model.architecture:
        require_vocab_fits(config, recipe.model, tokenizer.vocab_size - len(tokenizer.markers))
    if tokenizer.markers and text.vocab_size < tokenizer.vocab_size:
        if recipe.model.lora:
            raise UserError("model.lora leaves the embeddings as they are, so they cannot grow by markers.")
        text.vocab_size = tokenizer.vocab_size
    if given := recipe.model.architecture:
        if not has_own_vocab_size(recipe.model):
            text.vocab_size = tokenizer.vocab_size
        text.bos_token_id, text.eos_token_id = tokenizer.bos_id, tokenizer.end_id
        # An architecture's default pad id would freeze the embedding of some ordinary token.
        text.pad_token_id = given.get("pad_token_id")
    return config


def has_own_vocab_size(model: Model) -> bool:
    given = model.architecture
    return given is None or "vocab_size" in given or "vocab_size" in (given.get("text_config") or {})


def from_pretrained(model: Model) -> Any:
    assert model.pretrained
    base = base_of(model.pretrained)
    if base and base != model.pretrained:
        config = from_pretrained(model.model_copy(update={"pretrained": base}))
        return _apply_adapter(config, model.pretrained)
    try:
        folder = storage.local_copy(model.pretrained, weights=False)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # The hub, the file system and each config class fail in their own ways.
        raise cannot_load(model.pretrained, error) from None
    if model.config:
        config = _with_own_keys(config, PreTrainedConfig.get_config_dict(folder)[0], model)
    config = _with_attention(config if model.trust_remote_code else without_hub_kernels(config), model)
    if (other := getattr(config, "transformers_weights", WEIGHTS)) not in (None, WEIGHTS, INDEX):
        raise UserError(
            f"{model.pretrained} has its weights in {other}. Rename that to {WEIGHTS}, and remove transformers_weights from its config.json."
        )
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {}) and model.trust_remote_code
    multimodal = is_multimodal(config) and not config.is_encoder_decoder
    if not (own_code or multimodal or config.model_type in CAUSAL_MODELS):
        kind = (config.architectures or [f"{config.model_type} model"])[0]
        raise UserError(f"{model.pretrained} is a {kind}, not a causal language model.")
    if model.loader == "causal_lm":
        use_causal_class(config)
    return _apply_adapter(config, model.pretrained) if base else config


def use_causal_class(config: Any) -> None:
    if is_multimodal(config) and config.model_type in CAUSAL_MODELS and not is_reward_model(config):
        config.architectures = [CAUSAL_MODELS[config.model_type]]


def _apply_adapter(config: Any, adapter: str) -> Any:
    """Updates the base's config with the adapter's reward head or added tokens."""
    shapes, text, settings = adapter_shapes(adapter), config.get_text_config(), adapter_config(adapter) or {}
    added = settings.get("trainable_token_indices")
    if getattr(config, "tie_word_embeddings", False) and isinstance(added, list):
        text.vocab_size = max(text.vocab_size, *(number + 1 for number in added))
    # The head comes last and decides: some families have more embeddings than outputs.
    for name, shape in sorted(shapes.items(), key=lambda one: "lm_head" in one[0]):
        if _VOCABULARY_WEIGHT.search(name):
            text.vocab_size = shape[0]
        if name.endswith(".score.weight") and config.model_type in SCORING_MODELS:
            config.architectures, config.num_labels = [SCORING_MODELS[config.model_type]], shape[0]
    names_classifier = "ForSequenceClassification" in str(settings.get("auto_mapping"))
    if (names_classifier or settings.get("task_type") == "SEQ_CLS") and not is_reward_model(config):
        raise UserError(
            f"{adapter} is the adapter of a reward model, and was saved without its head, score.weight."
        )
    return config


def _with_own_keys(config: Any, content: dict[str, Any], model: Model) -> Any:
    keys, text = text_keys(model.config), config.get_text_config()
    # A stored config may hold keys that its class never reads.
    built_in = type(text).__module__.startswith("transformers.")
    _refuse_unknown_keys(keys, type(text)() if built_in else text, "model.config")
    return changed_config(config, content, keys)


def _with_attention(config: Any, model: Model) -> Any:
    if model.attention not in OWN_ATTENTIONS:
        config._attn_implementation = model.attention
    return config


def _from_architecture(model: Model) -> Any:
    settings = dict(model.architecture or {})
    model_type = settings.pop("model_type")
    if model_type not in CAUSAL_MODELS:
        raise UserError(
            f"model.architecture.model_type: transformers has no causal language model {model_type!r}."
            + suggestion(model_type.lower(), CAUSAL_MODELS, cutoff=0.6)
        )
    try:
        default = AutoConfig.for_model(model_type)
        _refuse_unknown_keys(settings, default, "model.architecture")
        config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))  # It fills in RoPE's mappings.
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"model.architecture: {brief(error)}") from None
    _refuse_uneven_heads(config)
    return _with_attention(_with_own_keys(config, settings, model) if model.config else config, model)


def _refuse_uneven_heads(config: Any) -> None:
    """Many architectures check this only when they are built, which is after Ray has started."""
    width, heads, groups = (
        getattr(config, key, None) for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    sizes_its_heads = any(
        re.search("head_(dim|size)|kv", key) for key, value in vars(config).items() if value
    )
    if isinstance(width, int) and isinstance(heads, int) and heads and width % heads and not sizes_its_heads:
        raise UserError(
            f"model.architecture: a width of {width} cannot be divided among {heads} attention heads."
        )
    if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
        raise UserError(
            f"model.architecture: {heads} attention heads cannot share {groups} num_key_value_heads."
        )


def _refuse_unknown_keys(settings: dict[str, Any], default: Any, section: str) -> None:
    """transformers accepts any key, so a misspelt width would silently give a model of 7B parameters."""
    known = {*default.to_dict(), *default.attribute_map, *_DERIVED_KEYS}
    for key in settings.keys() - known:
        # Some keys are declared nowhere, and read by name.
        folder = Path(inspect.getfile(type(default))).parent
        read_by_name = re.compile(rf"(getattr|hasattr|pop|get)\((\w+(\.\w+)?, )?\"{re.escape(key)}\"")
        if not any(read_by_name.search(file.read_text("utf-8")) for file in folder.glob("*.py")):
            raise UserError(f"{section}: {unknown_key(key, known)}")
