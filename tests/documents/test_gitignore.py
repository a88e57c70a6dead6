"""Files that git ignores are not read."""

import shutil
import subprocess
import time

import pytest
from disks import join_snippets, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import run_serve_command, search_snippets, wait_until

from sightrank.documents.scanning import scan_paths
from sightrank.integrations import langchain, llama_index

PUBLIC_TEXT = "The museum opens at nine."

requires_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture(scope="module")
def reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture
def work_tree(tmp_path):
    texts_by_path = {
        ".git/HEAD": "",
        ".gitignore": "credentials.csv\nbuild/\n",
        "open.txt": PUBLIC_TEXT,
        "credentials.csv": "key,confidential",
        "build/log.txt": "confidential log",
    }
    return write_files(tmp_path, texts_by_path)


def test_search_skips_ignored_paths(reranker, work_tree):
    result = reranker.search("key", work_tree)

    assert join_snippets(result) == PUBLIC_TEXT
    assert result.notes[0].startswith("Skipped 1 file and 1 directory that git ignores")


def test_no_ignore_flag_applies_to_one_search(run_cli, work_tree):
    flags = ["--encoders", "none", "--cache-dir", work_tree / ".cache"]

    unfiltered_result = run_cli("search", "key", work_tree, "--no-ignore", *flags)
    default_result = run_cli("search", "key", work_tree, *flags)

    assert "confidential" in unfiltered_result.stdout
    assert "confidential" not in default_result.stdout


def test_langchain_retriever_accepts_use_gitignore(reranker, work_tree):
    retriever = langchain.SightrankRetriever(paths=work_tree, reranker=reranker, use_gitignore=False)

    assert len(retriever.invoke("key")) == 3


def test_llama_index_retriever_accepts_use_gitignore(reranker, work_tree):
    retriever = llama_index.SightrankRetriever(paths=work_tree, reranker=reranker, use_gitignore=False)

    assert len(retriever.retrieve("key")) == 3


def test_gitignore_has_no_effect_outside_work_tree(reranker, work_tree):
    shutil.rmtree(work_tree / ".git")

    assert len(reranker.search("key", work_tree)) == 3


def test_search_reads_ignored_directory_named_as_root(reranker, work_tree):
    write_files(work_tree, {"build/credentials.csv": "key,value"})

    result = reranker.search("log", work_tree / "build")

    assert join_snippets(result) == "confidential log"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_gitignore_may_have_windows_encoding(reranker, work_tree, encoding):
    (work_tree / ".gitignore").write_bytes("credentials.csv \r\nbuild/\r\n".encode(encoding))

    assert len(reranker.search("key", work_tree)) == 1


def test_server_stops_serving_newly_ignored_file_immediately(run_cli, work_tree):
    with run_serve_command(run_cli, work_tree, "--cache-dir", work_tree / ".cache") as client:
        (hit,) = client.post("/v1/search", json={"query": "museum"}).json()["results"]

        (work_tree / ".gitignore").write_text("*\n")

        assert client.post("/v1/page", json={"unit": hit["unit"]}).status_code == 404
        assert search_snippets(client, "museum") == []
        wait_until(lambda: client.get("/v1/status").json()["files"] == 0)


def list_scanned_files(root):
    return {file.relative_path for file in scan_paths(root).files}


@pytest.mark.parametrize("rule", ["*c*r*e*d*e*n*t*", "**/**/**/**/**/**/credentials.*"])
def test_rule_with_over_five_wildcards_is_applied(work_tree, rule):
    (work_tree / ".gitignore").write_text(rule)

    assert list_scanned_files(work_tree) == {"open.txt", "build/log.txt"}


@pytest.mark.parametrize(
    ("rule", "path"),
    [
        pytest.param("*a" * 30 + "*b", "a" * 200 + ".txt", id="stars"),
        pytest.param("**/a/" * 30 + "b", "a/" * 60 + "a.txt", id="globstars"),
    ],
)
def test_rule_matching_avoids_exponential_backtracking(tmp_path, rule, path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": rule, path: ""})

    start_time = time.thread_time()
    scanned_files = list_scanned_files(tmp_path)

    assert time.thread_time() - start_time < 1
    assert scanned_files == {path}


def create_repository(directory, paths):
    subprocess.run(["git", "init", "--quiet", "--template=", directory], check=True)
    return write_files(directory, dict.fromkeys(paths, ""))


def list_files_with_git(root):
    """Return the text files that git doesn't ignore."""
    output = subprocess.check_output(["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=root, text=True)
    return {path for path in output.split("\0") if path.endswith(".txt")}


@requires_git
@pytest.mark.parametrize(
    "rule",
    ["[!a]*", "[^a]*", "[]a]*", "[a-]*", "[0-9]*", "[b-a]*", "[[:digit:]]*", r"[\]]*", "a[!x]b*", r"\#*", "[a", "a\\"],
)
def test_scan_agrees_with_git_on_special_characters(tmp_path, rule):
    create_repository(tmp_path, ["a.txt", "b.txt", "1.txt", "].txt", "-.txt", "#.txt", "a/b.txt", "[a/b.txt"])
    (tmp_path / ".gitignore").write_text(rule)

    assert list_scanned_files(tmp_path) == list_files_with_git(tmp_path)


IGNORE_FILES = [".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"]
SEGMENTS = ["a", "b", "a.txt", "b.txt", "*", "*.txt", "**", "?.txt", "[ab]", "*a*", "*a*.*t*x*t*"]


@st.composite
def generate_rule(draw):
    negation = draw(st.sampled_from(["", "", "!"]))
    anchor = draw(st.sampled_from(["", "/"]))
    segments = draw(st.lists(st.sampled_from(SEGMENTS), min_size=1, max_size=4))
    suffix = draw(st.sampled_from(["", "/"]))
    return negation + anchor + "/".join(segments) + suffix


@pytest.fixture(scope="module")
def nested_repository(tmp_path_factory):
    paths = []
    for directory in ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]:
        paths += [f"{directory}a.txt", f"{directory}b.txt"]
    return create_repository(tmp_path_factory.mktemp("repository"), paths)


@requires_git
@settings(max_examples=150)
@given(rules_by_file=st.dictionaries(st.sampled_from(IGNORE_FILES), st.lists(generate_rule(), max_size=4)))
def test_scan_agrees_with_git_on_random_rules(nested_repository, rules_by_file):
    for path in IGNORE_FILES:
        (nested_repository / path).unlink(missing_ok=True)
    write_files(nested_repository, {path: "\n".join(rules) for path, rules in rules_by_file.items()})

    assert list_scanned_files(nested_repository) == list_files_with_git(nested_repository)
