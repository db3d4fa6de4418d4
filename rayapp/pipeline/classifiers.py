"""Check a source's classifier on the driver, and load it on a worker."""

import functools
from collections.abc import Callable
from pathlib import Path

from rayapp import storage
from rayapp.cluster import Devices
from rayapp.data.adapter_folders import find_file, is_hub_name
from rayapp.data.curate.fields import Classifier
from rayapp.data.curate.signals import MeasureTask, classify_with
from rayapp.data.read.files import find_files
from rayapp.data.read.fingerprints import fingerprint_file
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.models.metadata import require_weights
from rayapp.recipe.curation import Score
from rayapp.runs.model_names import locate_model


def find_classifier(key: str, score: Score) -> Classifier:
    location = locate_model(str(score.classifier))
    if not (uri := find_file(location, "config.json")):
        raise UserError(
            f"{key}: {location} is no model that can be found. For a function, write {{function: NAME}}."
        )
    config = storage.read_json(uri)
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        raise UserError(f"{key}: {location} is no model for sequence classification.")
    require_weights(location)
    # transformers leaves the labels out of a config that has its two default ones.
    labels = {
        str(name): int(n) for n, name in (config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).items()
    }
    if (score.label not in labels) if score.label else len(labels) > 2:
        raise UserError(f"{key}: set 'label' to one of the model's: {', '.join(labels):.500}.")
    label = None if len(labels) == 1 else labels[score.label] if score.label else 1
    if is_hub_name(location):
        return Classifier(
            location, storage.digest(location, Path(uri).parent.name), label
        )  # With its commit.
    files = [one for one in find_files([location]) if "/" not in one.inner_path]
    return Classifier(location, storage.digest(list(map(fingerprint_file, files))), label)


def start_classifying(
    classifier: Classifier, memory_limit: float | None, devices: Devices
) -> Callable[[MeasureTask], None]:
    with quick_imports():
        import torch

        from rayapp.models.classifier import TextClassifier
        from rayapp.training import hardware
    device = hardware.claim(devices.names[0], devices.threads, memory_limit, sharded=False)
    dtype = torch.float32 if device.type == "cpu" else hardware.compute_dtype("auto", device)
    return functools.partial(
        classify_with, TextClassifier(classifier.location, classifier.label, device, dtype)
    )
