"""The sandbox's log records."""

import logging

from sightrank.documents import sandbox
from sightrank.documents.source import Source


def test_restart_is_logged_with_cause(caplog):
    caplog.set_level(logging.DEBUG, logger=sandbox.__name__)
    pool = sandbox._WorkerPool()
    source = Source(b"text", "private.txt")
    pool.run_step(source, "encoding.parse_text", ())
    (worker,) = pool._idle_workers
    worker._child.kill()
    worker._child.wait()

    pool.run_step(source, "encoding.parse_text", ())

    assert "Started sandbox process" in caplog.messages[0]
    assert f"restart of process {worker._child.pid} (exited while idle, return code -9)" in caplog.messages[-1]
    assert "private" not in caplog.text
