"""Loading and sharing of the encoders' engines."""

import logging

from tiny_encoders import POOLING_SETTINGS, open_encoder, update_json


def test_encoders_of_same_checkpoint_share_engine(bert_directory):
    engine = open_encoder(bert_directory).load()

    assert open_encoder(bert_directory).load() is engine


def test_engine_is_not_shared_after_pooling_edit(bert_directory):
    mean_engine = open_encoder(bert_directory).load()

    update_json(bert_directory / POOLING_SETTINGS, pooling_mode="cls")

    assert open_encoder(bert_directory).load() is not mean_engine


def test_load_logs_model_details(bert_directory, caplog):
    with caplog.at_level(logging.INFO, "sightrank.encoders"):
        open_encoder(bert_directory).load()

    assert "Loaded encoder bert in " in caplog.text
    assert "role=text, device=cpu, dtype=float32, engine=torch-float32" in caplog.text
