"""`sightrank serve` as an operator runs it."""

import signal
import subprocess
import sys

import httpx
from serving import post_rerank, read_scores


def test_serve_prints_only_its_address(tiny_model_directory):
    options = [
        "--model",
        tiny_model_directory,
        "--dtype",
        "float32",
        "--detail",
        "128",
        "--encoders",
        "none",
        "--port",
        "0",
    ]
    command = [sys.executable, "-m", "sightrank", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            address_line = next(line for line in process.stdout if "Serving on" in line)
            url = address_line.split()[-1]
            with httpx.Client(base_url=url, timeout=60) as client:
                valid_response = post_rerank(client, ["private"], path="/rerank?private")
                invalid_response = post_rerank(client, [{"image": "private"}])
        finally:
            process.send_signal(signal.SIGINT)
        remaining_output = process.stdout.read()

    assert url.startswith("http://127.0.0.1:")
    assert len(read_scores(valid_response)) == 1
    assert invalid_response.status_code == 400
    assert remaining_output.strip() == ""  # no user content, and no traceback at SIGINT


def test_serve_requires_api_key_off_loopback(run_cli):
    result = run_cli("serve", "--host", "0.0.0.0", "--port", "0")

    assert result.exit_code == 2
    assert "SIGHTRANK_API_KEY" in result.stderr
