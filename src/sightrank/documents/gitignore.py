"""Applies git's ignore rules as ripgrep does: only inside a work tree, and to tracked files too."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.paths import as_prefix
from sightrank.documents.source import get_file_state
from sightrank.documents.wildmatch import NO_MATCH, translate_glob

_MAX_CACHED_RULE_SETS = 256
_UNESCAPED_TRAILING_SPACES = re.compile(r"(?<!\\) +$")


class _RuleSet:
    """The rules of one ignore file, as one regular expression for files and one for directories.

    Each rule is a capturing group, so that a path costs one match.
    """

    def __init__(self, text: str) -> None:
        self._is_negated: list[bool] = []
        file_groups = []
        directory_groups = []

        # The last matching line wins in git, and the first matching alternative in a regular expression.
        for line in reversed(text.split("\n")):
            rule = _UNESCAPED_TRAILING_SPACES.sub("", line.removesuffix("\r"))
            glob = rule.removeprefix("!")
            if rule.startswith("#") or not glob.strip("/"):
                continue
            expression = translate_glob(_anchor_glob(glob.removesuffix("/")))
            file_expression = NO_MATCH if glob.endswith("/") else expression
            self._is_negated.append(rule.startswith("!"))
            file_groups.append(f"({file_expression})")
            directory_groups.append(f"({expression})")

        self._file_expression = re.compile("|".join(file_groups), re.DOTALL)
        self._directory_expression = re.compile("|".join(directory_groups), re.DOTALL)

    def match_path(self, relative_path: str, is_directory: bool) -> bool | None:
        """Return whether the last matching rule ignores `relative_path`, or None if no rule matches."""
        expression = self._directory_expression if is_directory else self._file_expression
        match = expression.fullmatch(relative_path.replace(os.sep, "/"))
        if match is None or match.lastindex is None:
            return None
        return not self._is_negated[match.lastindex - 1]


def _anchor_glob(glob: str) -> str:
    """Make `glob` relative to its ignore file's directory. One without a separator matches at any depth."""
    if "/" in glob:
        return glob.removeprefix("/")
    return f"**/{glob}"


@lru_cache(_MAX_CACHED_RULE_SETS)
def _parse_rules(text: str) -> _RuleSet:
    return _RuleSet(text)


@cache
def _read_excludes_setting() -> str:
    """Return the user's core.excludesFile, or an empty string if it is not set or git is not installed."""
    git_path = shutil.which("git")
    if git_path is None:
        return ""
    command = [git_path, "config", "--global", "--includes", "--path", "core.excludesFile"]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return os.fsdecode(process.stdout).rstrip("\r\n")


def _find_global_ignore_file() -> str:
    config_directory = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return _read_excludes_setting() or os.path.join(config_directory, "git", "ignore")


@dataclass(frozen=True)
class _ScopedRules:
    prefix: str  # the directory that the rules are relative to, with a trailing separator
    rules: _RuleSet


class GitIgnore:
    """The ignore rules of any directory. Each ignore file is read once, so an instance serves one scan.

    Attributes:
        diagnostics: One for each ignore file that couldn't be read.
        file_states: The `get_file_state` of each ignore file that was read, by path.
    """

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.file_states: dict[str, str] = {}
        self._rules_by_directory: dict[str, tuple[_ScopedRules, ...] | None] = {}

    def is_ignored(self, directory: str, path: str, is_directory: bool) -> bool:
        """Return whether a rule ignores `path` itself, an entry of `directory`. Both are absolute."""
        for scoped_rules in self._get_rules(directory) or ():
            is_ignored = scoped_rules.rules.match_path(path.removeprefix(scoped_rules.prefix), is_directory)
            if is_ignored is not None:
                return is_ignored
        return False

    def _get_rules(self, directory: str) -> tuple[_ScopedRules, ...] | None:
        """Return the rules for the entries of `directory` by descending precedence, or None outside a work tree."""
        unread_directories = []
        ancestor = directory
        while ancestor not in self._rules_by_directory:
            unread_directories.append(ancestor)
            if ancestor == os.path.dirname(ancestor):
                break
            ancestor = os.path.dirname(ancestor)

        for ancestor in reversed(unread_directories):
            self._rules_by_directory[ancestor] = self._read_rules(ancestor)
        return self._rules_by_directory[directory]

    def _read_rules(self, directory: str) -> tuple[_ScopedRules, ...] | None:
        inherited_rules = self._rules_by_directory.get(os.path.dirname(directory))
        ignore_files = [os.path.join(directory, ".gitignore")]
        is_work_tree_root = os.path.exists(os.path.join(directory, ".git"))
        if is_work_tree_root:
            inherited_rules = ()
            ignore_files.append(os.path.join(directory, ".git", "info", "exclude"))
            ignore_files.append(_find_global_ignore_file())
        if inherited_rules is None:
            return None

        prefix = as_prefix(directory)
        local_rules = [_ScopedRules(prefix, self._read_file(path)) for path in ignore_files if os.path.isfile(path)]
        return (*local_rules, *inherited_rules)

    def _read_file(self, path: str) -> _RuleSet:
        self.file_states[path] = get_file_state(path)
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            message = f"{path} can't be read ({error.strerror}), so every file in its scope is ignored."
            self.diagnostics.append(Diagnostic(DiagnosticCode.GITIGNORE_RULE, message))
            return _parse_rules("*")
        encoding = json.detect_encoding(data)  # Windows PowerShell writes UTF-16
        return _parse_rules(data.decode(encoding, "replace"))
