"""The embedding space changes with every setting that invalidates stored embeddings, and with no other."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from tiny_encoders import POOLING_SETTINGS, SPACE_CHANGING_SETTINGS, TEXTS, open_encoder, save_gemma3, update_json

from sightrank._util.digests import hash_values
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.storage.store import Store

RELEASE_030_CHUNK_BYTES = 1600
TORCH_IMPORT_SCRIPT = """
import sys
from sightrank.encoders.selection import open_encoders
from sightrank.storage.store import Store
encoder = open_encoders({"text": sys.argv[1]}, "cpu", "float32", Store()).text
encoder.embedding_space
print("torch" in sys.modules)
"""


def compute_release_030_space(source):
    return hash_values(find_checkpoint(source).revision, RELEASE_030_CHUNK_BYTES)[:16]


def read_space(model_directory, cache_directory):
    with closing(Store(cache_directory)) as store:
        return open_encoder(model_directory, store=store).embedding_space


@pytest.mark.parametrize(("file_name", "settings"), SPACE_CHANGING_SETTINGS)
def test_setting_that_release_030_ignored_changes_space(bert_directory, file_name, settings):
    update_json(bert_directory / file_name, **settings)

    assert open_encoder(bert_directory).embedding_space != compute_release_030_space(bert_directory)


def test_scaled_embeddings_change_space(tmp_path):
    directory = save_gemma3(tmp_path / "gemma")

    assert open_encoder(directory).embedding_space != compute_release_030_space(directory)


@pytest.mark.parametrize("role", DEFAULT_ENCODERS)
def test_default_encoder_keeps_release_030_space(role):
    name = DEFAULT_ENCODERS[role]

    assert open_encoder(name, role).embedding_space == compute_release_030_space(name)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_unedited_local_encoder_keeps_release_030_space(bert_directory, cache_directory, pooling):
    update_json(bert_directory / POOLING_SETTINGS, pooling_mode=pooling)

    spaces = {read_space(bert_directory, cache_directory) for _ in range(2)}

    assert spaces == {compute_release_030_space(bert_directory)}


def test_pooling_edit_changes_space(bert_directory, cache_directory):
    original_space = read_space(bert_directory, cache_directory)

    update_json(bert_directory / POOLING_SETTINGS, pooling_mode="cls")

    assert read_space(bert_directory, cache_directory) != original_space


def test_reverted_pooling_edit_restores_space(bert_directory, cache_directory):
    original_space = read_space(bert_directory, cache_directory)
    update_json(bert_directory / POOLING_SETTINGS, pooling_mode="cls")
    read_space(bert_directory, cache_directory)

    update_json(bert_directory / POOLING_SETTINGS, pooling_mode="mean")

    assert read_space(bert_directory, cache_directory) == original_space


def test_pooling_edit_invalidates_cached_embeddings(bert_directory, cache_directory):
    with closing(Store(cache_directory)) as store:
        open_encoder(bert_directory, store=store).get_embeddings(TEXTS)
    update_json(bert_directory / POOLING_SETTINGS, pooling_mode="cls")

    with closing(Store(cache_directory)) as store:
        encoder = open_encoder(bert_directory, store=store)
        embeddings = encoder.get_embeddings(TEXTS)

    np.testing.assert_array_equal(embeddings, encoder.encode(TEXTS))


def test_space_is_computed_without_importing_torch(bert_directory):
    output = subprocess.check_output([sys.executable, "-c", TORCH_IMPORT_SCRIPT, bert_directory], text=True)

    assert output.strip() == "False"
