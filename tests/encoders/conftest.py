import shutil

import pytest
import tiny
import transformers
from tiny_encoders import save_cross_encoder, save_text_encoder

from sightrank.encoders import openvino_engine


@pytest.fixture
def export_in_process(monkeypatch, tmp_path):
    """Compile into an empty cache, without the child process and its import of torch."""
    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(openvino_engine, "run_exporter", tiny.export_in_process)


@pytest.fixture(scope="session")
def bert_template(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("bert"), transformers.BertModel, transformers.BertConfig)


@pytest.fixture
def bert_directory(bert_template, tmp_path, export_in_process):
    """An editable text encoder with mean pooling."""
    return shutil.copytree(bert_template, tmp_path / "bert")


@pytest.fixture(scope="session")
def cross_encoder_template(tmp_path_factory):
    return save_cross_encoder(tmp_path_factory.mktemp("cross"))


@pytest.fixture
def cross_encoder_directory(cross_encoder_template, tmp_path, export_in_process):
    """An editable cross-encoder."""
    return shutil.copytree(cross_encoder_template, tmp_path / "cross")
