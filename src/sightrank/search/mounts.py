"""Distinguishes a deleted file from one whose drive is not mounted."""

import errno
import os
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sightrank.storage.index_rows import FileRow


def _hash_device_id(directory: Path) -> str:
    return f"{zlib.crc32(b'%d' % directory.stat().st_dev):x}"


def get_device_chain(path: str) -> str:
    """Return the hashed device id of each ancestor of `path`, nearest first, or "" if one can't be reached."""
    try:
        return " ".join(_hash_device_id(directory) for directory in Path(path).parents)
    except OSError:
        return ""


def is_absent(path: str | Path, *, follow_links: bool = True) -> bool:
    """Return whether `path` doesn't exist. Any other failure of `stat`, such as EACCES, gives False."""
    try:
        os.stat(path, follow_symlinks=follow_links)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    return False


def select_deleted_files(rows: Mapping[str, FileRow]) -> dict[str, FileRow]:
    """Return the rows whose path no longer leads to their file, unless that is because its drive is not mounted."""
    resolve_directory = cache(os.path.realpath)
    is_unmounted = cache(_is_unmounted)

    def is_deleted(path: str, row: FileRow) -> bool:
        directory = os.path.dirname(path)
        is_link = row.target != path
        if is_link and is_absent(path, follow_links=False) and os.path.isdir(directory):
            return True

        if is_absent(row.target):
            return not is_unmounted(os.path.dirname(row.target), row.device_chain)
        if is_link:
            return os.path.isdir(path) or os.path.realpath(path) != row.target

        # A link or a directory may have replaced the file, or a link may have replaced one of its ancestors.
        return os.path.islink(path) or os.path.isdir(path) or resolve_directory(directory) != directory

    return {path: row for path, row in rows.items() if is_deleted(path, row)}


def _is_unmounted(directory: str, device_chain: str) -> bool:
    """Return whether the drive that held `directory` when `device_chain` was recorded is unmounted.

    Device ids change at a remount, so the test is whether the drive's mount point is still a mount point.
    """
    devices = [item.partition("-")[0] for item in device_chain.split()]  # schema version 1 stored "device-inode"
    directories = [Path(directory), *Path(directory).parents]
    if len(devices) != len(directories):
        return False

    mount_index = 0
    while mount_index + 1 < len(devices) and devices[mount_index + 1] == devices[0]:
        mount_index += 1
    if any(map(os.path.isdir, directories[:mount_index])):
        return False

    mount_point = directories[mount_index]
    try:
        if not os.path.ismount(mount_point):
            return True
        # An automounter's directory is an empty mount point while its drive is unmounted.
        return _hash_device_id(mount_point) != devices[0] and not os.listdir(mount_point)
    except OSError:
        return True
