"""`sightrank cache`."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from sightrank._util.disk import get_user_cache_directory, translate_write_errors
from sightrank.cli.logs import Verbose
from sightrank.cli.options import CacheDir, Json
from sightrank.cli.output import print_json, print_line, print_table
from sightrank.documents.paths import is_within
from sightrank.result import escape_controls
from sightrank.runtime import model_cache
from sightrank.search.mounts import is_absent
from sightrank.storage import recovery
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.index import Index
from sightrank.storage.index_rows import FileRow
from sightrank.storage.schema import UNKNOWN_PATH
from sightrank.storage.store import Store
from sightrank.storage.tiers import DISK_TIERS

_MAX_PRINTED_PATHS = 20


def run_cache(
    action: Annotated[Literal["show", "clear", "repair"], Argument()] = "show",
    cache_dir: CacheDir = None,
    keep_index: Annotated[bool, Option("--keep-index", help="clear: remove only the VLM's cached work.")] = False,
    engines: Annotated[bool, Option("--engines", help="clear: also remove the compiled models.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show or clear what is stored: the index, the cache and the compiled models. Or repair a damaged index."""
    store = Store(cache_dir or get_user_cache_directory())
    disk = store.disk_cache
    assert disk
    if action == "clear":
        with translate_write_errors(disk.root):
            _clear_store(store, disk, keep_index)
            if engines:
                model_cache.delete_all_entries()
    elif action == "repair" and store.database.exists:
        recovery.repair(store.database, force=True)
    status = recovery.call_with_repair(store.database, lambda: _read_status(store, disk))
    if as_json:
        print_json(status)
    else:
        print_line(disk.root.parent)
        _print_status(status)


def _clear_store(store: Store, disk: DiskCache, keep_index: bool) -> None:
    if keep_index:
        store.records.import_legacy_records()
        recovery.call_with_repair(store.database, store.cleaner.remove_recomputable_entries)
    elif store.database.exists:
        with store.database.clear():  # nothing is deleted while the index is busy
            disk.clear()
    else:
        disk.clear()


def _read_status(store: Store, disk: DiskCache) -> dict[str, Any]:
    store.records.import_legacy_records()
    entries = {tier.value: disk.list_files(tier) for tier in DISK_TIERS} | {"engines": model_cache.list_entries()}
    status: dict[str, Any] = {"folder": str(disk.root)}
    for name, files in entries.items():
        status[name] = {"entries": len(files), "bytes": sum(size for _, size, _ in files)}
    status["records"], status["index"] = store.database.measure_usage()
    status["folders"] = []
    status["other_files"] = []
    if store.database.exists:
        index = Index(store.database)
        status["folders"] = _describe_roots(index)
        status["other_files"] = _list_unindexed_files(store, index)
    return status


def _describe_roots(index: Index) -> list[dict[str, Any]]:
    """Describe each directory that was searched, and each indexed file outside those."""
    directories = index.list_directories()
    loose_files = [path for path in index.list_files() if not any(is_within(path, root) for root in directories)]
    descriptions = []
    for root in directories + loose_files:
        rows = index.find_files([root])
        if rows:
            descriptions.append(_describe_root(index, root, rows))
    return descriptions


def _list_unindexed_files(store: Store, index: Index) -> list[str]:
    """List the files that were ranked or prepared, and so have cache entries, but aren't in the index."""
    origin_paths = {origin.path for origin in store.origins.find_all()}
    indexed_paths = {row.target for row in index.list_files().values()}
    return sorted(origin_paths - indexed_paths - {"", UNKNOWN_PATH})


def _describe_root(index: Index, path: str, rows: dict[str, FileRow]) -> dict[str, Any]:
    """Return the counts of a directory or file that was searched, and what was skipped in it."""
    document_ids = [row.document_id for row in rows.values() if row.document_id and not row.failure]
    return {
        "path": path,
        "files": len(document_ids),
        "pages": sum(map(index.count_units, document_ids)),
        "missing": sum(map(is_absent, rows)),
        "skipped": [{"file": file, "cause": row.failure} for file, row in rows.items() if row.failure],
    }


def _print_status(status: dict[str, Any]) -> None:
    rows = [("", "entries", "MB")]
    for name in (*DISK_TIERS, "engines", "records", "index"):
        rows.append((name, str(status[name]["entries"]), f"{status[name]['bytes'] / 1e6:,.1f}"))
    print_table(rows)
    if status["folders"]:
        print()
        _print_roots(status["folders"])

    other_files = status["other_files"]
    for path in other_files[:_MAX_PRINTED_PATHS]:
        print_line(f"Ranked or prepared, but not indexed: {path}")
    if len(other_files) > _MAX_PRINTED_PATHS:
        print(f"… and {len(other_files) - _MAX_PRINTED_PATHS:,} more, which --json lists.")


def _print_roots(roots: list[dict[str, Any]]) -> None:
    rows: list[tuple[str, ...]] = [("files", "pages", "skipped", "missing", "indexed")]
    causes = []
    for root in roots:
        counts = (root["files"], root["pages"], len(root["skipped"]), root["missing"])
        rows.append((*map(str, counts), escape_controls(root["path"])))
        causes += [skipped_file["cause"] for skipped_file in root["skipped"]]
    print_table(rows)
    for cause in dict.fromkeys(causes):
        print_line(f"Skipped: {cause}")
