"""The command line when its standard output is on a full disk."""

import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_stdout_write_failure_is_reported(flags):
    command = [sys.executable, "-m", "sightrank", "cache", *flags]

    with open("/dev/full", "w") as full_device:
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)

    assert process.returncode == 1
    assert process.stderr == "error: Standard output can't be written: No space left on device.\n"
