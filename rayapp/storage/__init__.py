"""Local paths and URIs behind one set of functions, through fsspec."""

from rayapp.storage.checked_json import parsing, read_checked_json, write_checked_json
from rayapp.storage.chunk_cache import ChunkCache, read_through_cache
from rayapp.storage.faults import enable_retries, is_full, is_transient, retrying
from rayapp.storage.files import (
    REQUEST_COST_BYTES,
    atomic_writer,
    create,
    exists,
    file_size,
    file_sizes,
    find,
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
from rayapp.storage.folders import (
    cached_files,
    clone_folder,
    concatenate,
    download_folder,
    local_copy,
    move_folder,
    scratch_folder,
    upload_folder,
    upload_model,
)
from rayapp.storage.manifests import MANIFEST, add_to_manifest, check_folder, file_checksum, write_manifest
from rayapp.storage.outputs import model_folder, require_free
from rayapp.storage.paths import absolute, digest, filesystem, in_ray_job, is_local, join, lasting
