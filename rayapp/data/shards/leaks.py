"""Refuse sources that would train on what one of them holds out."""

from rayapp import storage
from rayapp.data.read.files import SourceFiles, identity
from rayapp.data.shards.corpus import SourceShards
from rayapp.errors import UserError
from rayapp.recipe import Data


def refuse_leaks(data: Data, found: dict[str, SourceFiles], frozen: dict[str, SourceShards]) -> None:
    """`found` has the sources that were just listed, and `frozen` those that a run has had from its start."""
    if not found or len(data.sources) == 1:
        return
    train = {name: [file.name for file in files.train] for name, files in found.items()}
    validated_by = {identity(file.name): name for name, files in found.items() for file in files.validation}
    for name, shards in frozen.items():
        train[name] = list(dict.fromkeys(file for shard in shards.train for file in shard.files))
        validated_by |= {identity(file): name for shard in shards.validation for file in shard.files}

    # Each source is split on its own, so only sources that are wholly alike hold out the same rows.
    splits = {name: data.holds_out and not source.validation for name, source in data.sources.items()}
    identities = {name: [identity(file) for file in files] for name, files in train.items()}
    likeness = {
        name: storage.digest(identities[name], source.documents, bool(source.transform), splits[name])
        for name, source in data.sources.items()
        if name in train
    }
    owners: dict[tuple[str, str], str] = {}
    for name, files in train.items():
        for file, same in zip(files, identities[name], strict=True):
            other = validated_by.get(same) or owners.setdefault((same, data.sources[name].column), name)
            unlike = other in likeness and likeness[other] != likeness[name]
            if same in validated_by or (unlike and (splits[name] or splits[other])):
                raise UserError(
                    f"{file} is in the sources {other} and {name}, so one would train on what the other "
                    "holds out. Leave it out of one with 'exclude'."
                )
