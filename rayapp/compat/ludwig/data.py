"""The data flags, the cache beside the data, and `preprocess`."""

import os
from argparse import Namespace

from rayapp import storage
from rayapp.cluster import connect_to_map
from rayapp.compat.ludwig import settings
from rayapp.compat.ludwig.console import Console
from rayapp.errors import UserError, brief
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.cache import Cache
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.labels import warnings_of_splits
from rayapp.tabular.data.metadata import require_fitting
from rayapp.tabular.data.preparation import Map, Prepared, Sources, prepare

_ROLES = ("dataset", "training_set", "validation_set", "test_set")
_FOR_TRAINING = ("combiner", "trainer", "hyperopt", "adapter", "quantization", "generation")


def preprocess(options: Namespace, console: Console) -> None:
    content = settings.config_content(options)
    config = settings.trainable_config({key: content[key] for key in content if key not in _FOR_TRAINING})
    sources, metadata = sources_of(options), given_metadata(options, config)
    seed = settings.seed(options)
    cache = Cache(config, sources, seed, metadata)
    with (
        storage.scratch_folder(os.path.dirname(storage.absolute(cache.metadata_uri))) as logs,
        connect_to_map(logs, settings.is_local(options, config), console.note) as cluster,
    ):
        prepared = prepare(config, sources, seed, metadata, cluster.map, console.warn)
    _warn_of_labels(config, prepared, console)
    cache.write(prepared)
    console.note(f"{_sizes(prepared)}. Wrote {cache.metadata_uri}, and the splits beside it.")


def sources_of(options: Namespace) -> Sources:
    paths = {role: path for role in _ROLES if (path := getattr(options, role))}
    if not ({"dataset", "training_set"} & paths.keys()) or ("dataset" in paths and len(paths) > 1):
        raise UserError("Give either --dataset, or --training_set with any --validation_set and --test_set.")
    return Sources(paths, options.data_format, options.header)


def given_metadata(options: Namespace, config: Config) -> Metadata | None:
    if not (path := options.training_set_metadata):
        return None
    if not storage.exists(path):
        raise UserError(f"--training_set_metadata: there is no file {path}.")
    metadata = storage.read_json(path)
    require_fitting(config, metadata, path)
    return metadata


def cached_or_prepared(
    options: Namespace, config: Config, seed: int, metadata: Metadata | None, map: Map, console: Console
) -> Prepared:
    sources = sources_of(options)
    cache = None if options.skip_save_processed_input else Cache(config, sources, seed, metadata)
    if cache and (prepared := cache.read()):
        console.note(f"{_sizes(prepared)}, from the cache beside {cache.metadata_uri}")
        _warn_of_labels(config, prepared, console)
        return prepared
    prepared = prepare(config, sources, seed, metadata, map, console.warn)
    console.note(_sizes(prepared))
    _warn_of_labels(config, prepared, console)
    try:
        if cache:
            cache.write(prepared)
    except (OSError, UserError) as error:  # The data's folder may be read-only, and training needs no cache.
        console.warn(f"The encoded data is not kept: {brief(error)}")
    return prepared


def _warn_of_labels(config: Config, prepared: Prepared, console: Console) -> None:
    for warning in warnings_of_splits(config, prepared.metadata, prepared.splits):
        console.warn(warning)


def _sizes(prepared: Prepared) -> str:
    return "Rows: " + ", ".join(f"{len(rows):,} {split}" for split, rows in prepared.splits.items())
