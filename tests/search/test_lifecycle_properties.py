"""After any sequence of changes, search returns exactly the readable files, and the cache has no other text."""

import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path

from disks import INDEX_FILE, join_snippets
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from samples import write_pdf

MARKER = re.compile(r"zq\d{4}xk")  # a unique word in each version of a file
DIRECTORIES = ["", "sub/", "private/", ".hidden/", "../outside/"]
FILE_NAMES = ["a.txt", "b.txt", "c.pdf"]
PATHS = [directory + name for directory, name in itertools.product(DIRECTORIES, FILE_NAMES)]
# Shrinking a failure takes minutes, since each step is a search.
SETTINGS = settings(max_examples=20, stateful_step_count=25, phases=[Phase.generate])
PATTERNS = ["private", "sub", "b.txt"]


class FileSystemMachine(RuleBasedStateMachine):
    """Random file operations, checked against a model of the access rules that is written from the docs alone."""

    def __init__(self, make_reranker):
        super().__init__()
        self.base_directory = Path(tempfile.mkdtemp()).resolve()
        self.root = self.base_directory / "docs"
        self.cache_directory = self.base_directory / "cache"
        self.reranker = make_reranker(cache_dir=self.cache_directory, encoders="none")
        self.serial_numbers = itertools.count()
        self.markers_by_content = {}
        self.excluded_names = set()
        self.ignored_names = set()
        (self.root / ".git").mkdir(parents=True)

    def teardown(self):
        self.reranker.close()
        shutil.rmtree(self.base_directory)

    def resolve_path(self, relative_path):
        path = Path(os.path.normpath(self.root / relative_path))
        path.parent.mkdir(exist_ok=True)
        return path

    def list_entries(self):
        return [path for path in map(self.resolve_path, PATHS) if os.path.lexists(path)]

    def select_source_and_destination(self, source_index, relative_path):
        """Return an existing entry, and another path with the same extension, which is deleted if it exists."""
        destination = self.resolve_path(relative_path)
        sources = [path for path in self.list_entries() if path.suffix == destination.suffix and path != destination]
        if not sources:
            return None, None
        destination.unlink(missing_ok=True)
        return sources[source_index % len(sources)], destination

    @initialize(relative_paths=st.sets(st.sampled_from(PATHS), min_size=4, max_size=8))
    def create_files(self, relative_paths):
        for relative_path in sorted(relative_paths):
            self.write_file(relative_path)

    @rule(relative_path=st.sampled_from(PATHS))
    def write_file(self, relative_path):
        """Create a file, or edit one, perhaps through a link."""
        path = Path(os.path.realpath(self.resolve_path(relative_path)))
        if path.is_symlink():  # a cycle of links
            path.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        marker = f"zq{next(self.serial_numbers):04}xk"
        if path.suffix == ".pdf":
            write_pdf(path, [f"{marker} is on this page\n" + "these lines only fill up the rest of it\n" * 3])
        else:
            path.write_text(f"{marker} is in this file.")
        self.markers_by_content[path.read_bytes()] = marker

    @rule(source_index=st.integers(0, 99), relative_path=st.sampled_from(PATHS))
    def rename_file(self, source_index, relative_path):
        source, destination = self.select_source_and_destination(source_index, relative_path)
        if source:
            source.rename(destination)

    @rule(source_index=st.integers(0, 99), relative_path=st.sampled_from(PATHS))
    def copy_file(self, source_index, relative_path):
        source, destination = self.select_source_and_destination(source_index, relative_path)
        if source and source.exists():
            shutil.copy(source, destination)

    @rule(source_index=st.integers(0, 99), relative_path=st.sampled_from(PATHS))
    def link_file(self, source_index, relative_path):
        source, destination = self.select_source_and_destination(source_index, relative_path)
        if source:
            destination.symlink_to(source)

    @rule(index=st.integers(0, 99))
    def delete_file(self, index):
        entries = self.list_entries()
        if entries:
            entries[index % len(entries)].unlink()

    @rule(name=st.sampled_from(["sub", "private"]))
    def replace_directory(self, name):
        shutil.rmtree(self.root / name, ignore_errors=True)
        (self.root / name).mkdir()

    @rule()
    def rename_root(self):
        self.root = self.root.rename(self.base_directory / f"docs{next(self.serial_numbers)}")

    @rule(name=st.sampled_from(PATTERNS))
    def toggle_exclusion(self, name):
        self.excluded_names ^= {name}

    @rule(name=st.sampled_from(PATTERNS))
    def toggle_ignore_rule(self, name):
        self.ignored_names ^= {name}
        (self.root / ".gitignore").write_text("\n".join(sorted(self.ignored_names)))

    @rule(relative_path=st.sampled_from(["", "sub", *PATHS]))
    def forget_path(self, relative_path):
        path = self.resolve_path(relative_path)
        entries = self.list_readable_entries()
        removed_files = {entry.resolve() for entry in entries if entry.is_relative_to(path)}
        removed_files.add(Path(os.path.realpath(path)))

        self.reranker.forget(path)

        remaining_entries = [entry for entry in entries if entry.resolve() not in removed_files]
        assert self.list_stored_markers() <= self.get_markers(remaining_entries)

    def is_denied(self, path):
        if not path.is_relative_to(self.root):  # .gitignore doesn't apply outside the root
            names = set(path.relative_to(self.base_directory).parts)
            return ".hidden" in names or bool(names & self.excluded_names)
        names = set(path.relative_to(self.root).parts)
        return ".hidden" in names or bool(names & (self.excluded_names | self.ignored_names))

    def list_readable_entries(self):
        entries = [path for path in self.list_entries() if path.is_relative_to(self.root) and path.exists()]
        return [path for path in entries if not self.is_denied(path) and not self.is_denied(path.resolve())]

    def get_markers(self, paths):
        return {self.markers_by_content[path.read_bytes()] for path in paths}

    def list_stored_markers(self):
        contents = [path.read_bytes() for path in self.cache_directory.rglob("*") if path.is_file()]
        return set(MARKER.findall(b" ".join(contents).decode("latin-1")))

    @invariant()
    def check_only_readable_markers_are_visible(self):
        result = self.reranker.search("which word", self.root, exclude=sorted(self.excluded_names))

        expected = self.get_markers(self.list_readable_entries())
        assert set(MARKER.findall(join_snippets(result))) == expected
        assert (self.cache_directory / INDEX_FILE).exists()
        assert self.list_stored_markers() == expected


def test_random_changes_expose_only_readable_files(make_reranker):
    run_state_machine_as_test(lambda: FileSystemMachine(make_reranker), settings=SETTINGS)
