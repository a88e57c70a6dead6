"""`readout="auto"` on a model that no readout can use."""

import pytest
import tiny_qwen

from sightrank import Reranker, UnreadableError


def test_auto_rejects_unknown_model_that_fails_self_check(tmp_path):
    model_directory = tiny_qwen.save_qwen(tmp_path, "qwen3_vl")

    with pytest.raises(UnreadableError, match="No readout passed"):
        Reranker(model_directory, encoders="none")
