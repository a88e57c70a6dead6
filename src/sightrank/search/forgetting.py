"""Removes everything that is stored about some files."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from sightrank._util.digests import hash_values
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents import formats
from sightrank.documents.access import AccessPolicy, Paths, expand_paths
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.paths import is_within_any, resolve_parent
from sightrank.documents.scanning import DiscoveredFile, scan_dataset
from sightrank.documents.units import parse_file, parse_parts
from sightrank.errors import InputError
from sightrank.search.leases import LeaseRegistry
from sightrank.search.lifecycle import GarbageCollector, RemovalCause
from sightrank.storage import recovery
from sightrank.storage.index import Index
from sightrank.storage.index_rows import FileRow
from sightrank.storage.store import Store
from sightrank.text.normalization import TextForm, format_text


class ForgetReport(NamedTuple):
    """The number of files that were removed from the index, and a diagnostic for each server that still serves any."""

    file_count: int
    diagnostics: list[Diagnostic]


def forget_files(store: Store, paths: Paths) -> ForgetReport:
    """Remove the index rows, OCR results, handles and cache entries of some files.

    Content that another copy of a file shares is retained.

    Args:
        store: The index and the caches.
        paths: A file or directory, or several. They need not exist.

    Returns:
        The number of indexed files that were removed, and warnings about running servers.

    Raises:
        StorageError: The index can't be written.
    """
    paths = expand_paths(paths)
    existing_paths = [path for path in paths if os.path.exists(path)]
    existing_files = scan_dataset(existing_paths).files
    # If a path is a link, both the link and its target are removed.
    roots = {os.path.realpath(path) for path in paths} | {resolve_parent(path) for path in paths}
    leases = LeaseRegistry(store.database.cache_directory)

    remove_files = partial(_remove_files, store, leases, roots, existing_files)
    removed_rows = recovery.call_with_repair(store.database, remove_files)

    real_paths = {file.real_path for file in existing_files}
    real_paths.update(row.target for row in removed_rows.values() if os.path.isfile(row.target))
    return ForgetReport(len(removed_rows), _describe_servers(leases, real_paths))


def _remove_files(
    store: Store, leases: LeaseRegistry, roots: set[str], existing_files: Sequence[DiscoveredFile]
) -> dict[str, FileRow]:
    """Remove the files at or below `roots` and the targets of their links, and return their rows in the index."""
    store.records.import_legacy_records()
    store.database.check_integrity("files", "owners", "origins")  # a missed row would leave its text
    index = Index(store.database)
    collector = GarbageCollector(index, store, leases)

    outside_targets = {file.real_path for file in existing_files if not is_within_any(file.real_path, roots)}
    removed_paths = [*roots, *outside_targets]
    rows = index.find_files(removed_paths)
    for path, row in index.list_links().items():
        if row.target in outside_targets or is_within_any(row.target, roots):
            rows[path] = row

    # A file that was only ranked or prepared isn't in the index, but its digests identify what is stored about it.
    digests = set()
    for file in existing_files:
        if file.location not in rows:
            digests |= _compute_content_digests(file)

    with store.database.open_transaction():
        origins = store.origins.find_below(removed_paths)
        store.origins.remove(origins)
        collector.remove_deleted_files(skipped_paths=rows.keys())  # such as these files' paths before a rename
        collector.remove_files(rows, RemovalCause.FORGOTTEN)
        collector.collect_content(digests | {origin.owner for origin in origins}, RemovalCause.FORGOTTEN)
        # An OCR result that was stored without an origin may belong to a file that has been deleted since.
        collector.collect_content(store.owners.list_record_owners(), RemovalCause.UNREFERENCED)
        index.remove_directories(roots)

    if rows or existing_files:
        store.cleaner.remove_unowned_entries()
    store.cleaner.remove_dangling_owners()
    return rows


def _compute_content_digests(file: DiscoveredFile) -> set[str]:
    """Return the digests under which the texts and images of `file` may be stored, as far as it is readable."""
    digests = set()
    with suppress(InputError):
        for content in _load_contents(file):
            if isinstance(content, str):
                digests.add(hash_values(format_text(content, TextForm.PARAGRAPHS)))
                digests.add(hash_values(format_text(content, TextForm.SINGLE_LINE)))
            else:
                digests.update((content.digest, hash_values(content.text)))
    return digests


def _load_contents(file: DiscoveredFile) -> list[str | LazyImage]:
    source = file.to_source()
    file_format = formats.get_format_or_text(file.path)
    contents: list[str | LazyImage] = []
    if file_format is formats.TEXT:  # `read_file` makes one candidate of the full text
        contents.append(str(parse_parts(source, file_format)[0].value))
    contents += [unit.content for unit in parse_file(source, file_format).units]
    return contents


def _describe_servers(leases: LeaseRegistry, real_paths: Collection[str]) -> list[Diagnostic]:
    """Return a diagnostic for each running server that will index any of `real_paths` again."""
    diagnostics = []
    for lease in leases.list_leases():
        if lease.is_server and _allows_any_file(lease.build_policy(), real_paths):
            message = (
                f"A server (process {lease.process_id}) still watches {', '.join(lease.paths)}, and will index these "
                "files again. Stop it, or restart it with --exclude, and then forget them again."
            )
            diagnostics.append(Diagnostic(DiagnosticCode.FILE_STILL_SERVED, message))
    return diagnostics


def _allows_any_file(policy: AccessPolicy, real_paths: Collection[str]) -> bool:
    """Return whether a server's `policy` allows any of `real_paths`, directly or through a link."""
    if any(policy.get_denial(path, path) is None for path in real_paths):
        return True

    # A server follows a link inside a directory only to a target that it allows directly. That leaves roots.
    for root in policy.roots:
        target = os.path.realpath(root.location)
        if target in real_paths and policy.get_denial(root.location, target) is None:
            return True
    return False
