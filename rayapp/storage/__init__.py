"""Local paths and URIs behind one set of functions, through fsspec."""

from rayapp.storage.faults import is_passing, patient, wait_out_faults
from rayapp.storage.files import (
    atomic_writer,
    create,
    exists,
    file_size,
    file_sizes,
    list_names,
    open_file,
    read_bytes,
    read_json,
    read_ranges,
    remove,
    remove_folder,
    require_format,
    write_bytes,
    write_json,
)
from rayapp.storage.folders import cached_files, concatenate, local_copy, scratch_folder, upload_folder
from rayapp.storage.outputs import model_folder, require_free
from rayapp.storage.paths import absolute, digest, filesystem, in_ray_job, is_local, join, lasting

__all__ = [
    "absolute",
    "atomic_writer",
    "cached_files",
    "concatenate",
    "create",
    "digest",
    "exists",
    "file_size",
    "file_sizes",
    "filesystem",
    "in_ray_job",
    "is_local",
    "is_passing",
    "join",
    "lasting",
    "list_names",
    "local_copy",
    "model_folder",
    "open_file",
    "patient",
    "read_bytes",
    "read_json",
    "read_ranges",
    "remove",
    "remove_folder",
    "require_format",
    "require_free",
    "scratch_folder",
    "upload_folder",
    "wait_out_faults",
    "write_bytes",
    "write_json",
]
