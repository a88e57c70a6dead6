"""Runs a real uvicorn server on a free loopback port, and sends it requests."""

import base64
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from samples import build_page_text, write_pdf

from sightrank.server import app
from sightrank.server.app import create_app, create_server

HOST = "127.0.0.1"
REQUEST_TIMEOUT_SECONDS = 60
WAIT_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.1


def encode_base64(data):
    return base64.b64encode(data).decode()


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(predicate):
    """Return the first true value of `predicate`."""
    for _ in range(round(WAIT_TIMEOUT_SECONDS / POLL_INTERVAL_SECONDS)):
        if value := predicate():
            return value
        time.sleep(POLL_INTERVAL_SECONDS)
    pytest.fail(f"{predicate.__name__} was still false after timeout={WAIT_TIMEOUT_SECONDS} s.")


@contextmanager
def run_server(reranker, max_queue_size=8, port=0, **app_options):
    """Serve `reranker` in a thread, and yield an httpx client. Its `server` attribute is the uvicorn server."""
    listener = socket.create_server((HOST, port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as `sightrank serve` does
    server = create_server(create_app(reranker, max_queue_size, **app_options))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()

    with _create_client(listener.getsockname()[1]) as client:
        client.server = server
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_serve_command(run_cli, *arguments, encoders="none"):
    """Run `sightrank serve` in a thread, and yield a client once indexing has finished.

    After the block, the client's `outcome` attribute is the command's `CliResult`.
    """
    port = find_free_port()
    server_future = Future()

    def create_observed_server(application):
        server_future.set_result(create_server(application))
        return server_future.result()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(app, "create_server", create_observed_server)
        command_future = pool.submit(run_cli, "serve", *arguments, "--port", port, "--encoders", encoders)
        wait_until(lambda: server_future.done() or command_future.done())
        assert server_future.done(), command_future.result().stderr

        with _create_client(port) as client:
            try:
                wait_until_indexed(client)
                yield client
            finally:
                server_future.result().should_exit = True
                client.outcome = command_future.result()


def _create_client(port):
    return httpx.Client(base_url=f"http://{HOST}:{port}", timeout=REQUEST_TIMEOUT_SECONDS)


def wait_until_indexed(client):
    wait_until(lambda: client.get("/v1/status").json()["waiting"] == 0)


def post_rerank(client, documents, query="red", path="/v1/rerank", headers=None, **fields):
    return client.post(path, json={"query": query, "documents": documents, **fields}, headers=headers)


def post_search(client, query, **fields):
    return client.post("/v1/search", json={"query": query, **fields})


def read_json(response):
    """Return the body of a response that must have status 200."""
    assert response.status_code == 200, response.text
    return response.json()


def read_scores(response):
    """Return a rerank response's scores in the order of the request's documents."""
    hits = sorted(read_json(response)["results"], key=lambda hit: hit["index"])
    return [hit["relevance_score"] for hit in hits]


def prepare_handles(client, documents):
    """Prepare `documents`, and return the documents that refer to their handles."""
    reply = read_json(client.post("/v1/prepare", json={"documents": documents}))
    return [{"handle": prepared_document["handle"]} for prepared_document in reply["handles"]]


def search_snippets(client, query, **fields):
    reply = post_search(client, query, **fields).raise_for_status().json()
    return [hit["snippet"] for hit in reply["results"]]


def write_served_directory(parent):
    """Write a directory with two servable files, a hidden file, and two links to outside it."""
    directory = parent / "docs"
    directory.mkdir()
    write_pdf(directory / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    (directory / "owls.txt").write_text("Owls hunt at night.")
    (directory / ".env.txt").write_text("a hidden password")

    (parent / "outside.txt").write_text("the password of the safe")
    (directory / "link.txt").symlink_to(parent / "outside.txt")
    (directory / "up").symlink_to(parent)
    return directory
