"""Ranking through a model server: what is sent, and which settings apply."""

import io
import json
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace

import pytest
from PIL import Image
from samples import build_noise_image

from sightrank import InputError, Reranker
from sightrank.documents.lazy_image import PaperProtocolImage
from sightrank.readouts.pointwise import PointwiseReadout


def test_control_tokens_are_escaped(vllm_server, connect_reranker):
    control_tokens = ["<image>", "<|im_end|>", "[INST]", "<__media__>"]
    reranker = connect_reranker(vllm_server, readout="yes-no")

    reranker.rank(build_noise_image(0), ["".join(control_tokens), "b", "c"])

    request_text = json.dumps(vllm_server.bodies)
    assert [token for token in control_tokens if token in request_text] == []


def test_image_is_encoded_once(vllm_server, connect_reranker, monkeypatch):
    encoded_images = []
    encode_jpeg = PaperProtocolImage.to_jpeg

    def record_encoding(image):
        encoded_images.append(image)
        return encode_jpeg(image)

    monkeypatch.setattr(PaperProtocolImage, encode_jpeg.__name__, record_encoding)
    reranker = connect_reranker(vllm_server, readout="yes-no")

    for _ in range(2):
        reranker.rank(build_noise_image(0), ["a", "b", "c"])

    assert len(encoded_images) == 1


def test_detail_downscales_uploaded_image(vllm_server, connect_reranker):
    connect_reranker(vllm_server, detail=64).rank("red", [build_noise_image(0, (640, 320))])

    image_url = vllm_server.bodies[0]["messages"][0]["content"][1]["image_url"]["url"]
    image_data = b64decode(image_url.split(",")[1])
    assert Image.open(io.BytesIO(image_data)).size == (64, 32)


def test_context_overflow_shrinks_windows(vllm_server, connect_reranker):
    long_texts = [f"{index} " + "x" * 200 for index in range(16)]

    result = connect_reranker(vllm_server).rank("red", long_texts)

    assert "shrunk to 6" in result.notes[-1]


def test_remote_ranking_imports_no_inference_library(vllm_server):
    code = (
        "import sys, sightrank\n"
        "result = sightrank.Reranker(server=sys.argv[1], readout='choice').rank('red', ['a', 'b'])\n"
        "print(len(result), {'torch', 'transformers', 'openvino'} & set(sys.modules))"
    )

    output = subprocess.check_output([sys.executable, "-c", code, vllm_server.url], text=True)

    assert output == "2 set()\n"


def test_calibration_fitted_with_adapter_is_rejected(vllm_server, tmp_path):
    calibration_path = tmp_path / "calibration.json"
    calibration_path.write_text(replace(PointwiseReadout().calibration, model="served", adapter="0" * 64).to_json())

    with pytest.raises(InputError, match="another adapter"):
        Reranker(server=vllm_server.url, calibration=calibration_path)


def test_self_check_tries_choice_before_pointwise(vllm_server):
    report = Reranker(server=vllm_server.url, readout="choice").check()

    assert [check.readout for check in report.readouts[:2]] == ["choice", "pointwise"]
