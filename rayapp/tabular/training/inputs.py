"""What training starts from: a config that can be trained, and the encoded table or its cache."""

from typing import Any

from rayapp.errors import UserError, brief
from rayapp.runs.model_names import locate_model
from rayapp.tabular.config.features import UNTRAINABLE_TYPES
from rayapp.tabular.config.schema import Config, LlmConfig, read_config
from rayapp.tabular.console import Console
from rayapp.tabular.data.cache import Cache
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.labels import split_label_warnings
from rayapp.tabular.data.preparation import Map, Prepared, Sources, prepare


def trainable_config(content: dict[str, Any]) -> Config:
    """Check a config, and make its pretrained models' paths absolute for other processes and later commands."""
    config = read_config(content)
    for feature in config.features:
        if feature.type in UNTRAINABLE_TYPES:
            raise UserError(f"{feature.name}: training on the type {feature.type} is not supported yet.")
    if isinstance(config, LlmConfig):
        return config.model_copy(update={"base_model": locate_model(config.base_model)})
    inputs = list(config.input_features)
    for number, feature in enumerate(inputs):
        if name := config.tokenizer_of(feature):
            encoder = feature.encoder.model_copy(update={"pretrained_model_name_or_path": locate_model(name)})
            inputs[number] = feature.model_copy(update={"encoder": encoder})
    return config.model_copy(update={"input_features": inputs})


def load_data(
    config: Config,
    sources: Sources,
    seed: int,
    metadata: Metadata | None,
    map: Map,
    console: Console,
    use_cache: bool,
) -> Prepared:
    """Encode and split a table, unless the cache beside it still fits."""
    cache = Cache(config, sources, seed, metadata) if use_cache else None
    cached = cache.read() if cache else None
    data = cached or prepare(config, sources, seed, metadata, map, console.warn)
    origin = f", from the cache beside {cache.metadata_uri}" if cache and cached else ""
    console.note("Rows: " + ", ".join(f"{len(one):,} {split}" for split, one in data.splits.items()) + origin)
    for warning in split_label_warnings(config, data.metadata, data.splits):
        console.warn(warning)
    try:
        if cache and not cached:
            cache.write(data)
    except (OSError, UserError) as error:  # The data's folder may be read-only, and training needs no cache.
        console.warn(f"The encoded data is not kept: {brief(error)}")
    return data
