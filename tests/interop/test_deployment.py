"""The search page and API behind a real nginx, and in Firefox."""

import shutil
import subprocess

import httpx
import pytest
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from samples import build_page_text, write_pdf
from serving import find_free_port, run_server, wait_until

FIREFOX_PATH = shutil.which("firefox") or shutil.which("firefox-esr")
NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path .; proxy_temp_path .;
    server { listen 127.0.0.1:%d; location / { proxy_pass %s; proxy_set_header Host $http_host; } }
}
"""
AUTHORIZATION = {"Authorization": "Bearer k"}
QUERY = "all about the harbour"


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    return write_pdf(tmp_path_factory.mktemp("pdf") / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])


# nginx


def wait_for_index_behind_proxy(proxy_client):
    def is_indexed():
        try:
            return proxy_client.get("/v1/status", headers=AUTHORIZATION).json()["files"] == 1
        except httpx.ConnectError:  # nginx is still starting
            return False

    wait_until(is_indexed)


@pytest.fixture(scope="module")
def proxy_client(default_reranker, pdf_path, tmp_path_factory):
    """A client that reaches a server with an API key through nginx, under a public host name."""
    if not shutil.which("nginx"):
        pytest.skip("needs nginx on PATH")
    nginx_directory = tmp_path_factory.mktemp("nginx")
    port = find_free_port()
    headers = {"Host": f"search.example:{port}", "Origin": f"http://search.example:{port}"}

    with run_server(default_reranker, api_key="k", paths=[pdf_path]) as client:
        (nginx_directory / "nginx.conf").write_text(NGINX_CONFIG_TEMPLATE % (port, client.base_url))
        with (
            subprocess.Popen(["nginx", "-p", nginx_directory, "-c", "nginx.conf", "-e", "stderr"]) as nginx,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as proxy_client,
        ):
            try:
                wait_for_index_behind_proxy(proxy_client)
                yield proxy_client
            finally:
                nginx.terminate()


def test_proxied_page_needs_no_api_key(proxy_client):
    assert proxy_client.get("/").status_code == 200


def test_proxied_search_needs_api_key(proxy_client):
    assert proxy_client.post("/v1/search", json={"query": QUERY}).status_code == 401


def test_proxied_search_rejects_other_origin(proxy_client):
    headers = AUTHORIZATION | {"Origin": "http://other.example"}
    assert proxy_client.post("/v1/search", json={"query": QUERY}, headers=headers).status_code == 403


def test_proxied_search_finds_page(proxy_client):
    reply = proxy_client.post("/v1/search", json={"query": QUERY}, headers=AUTHORIZATION).json()
    assert reply["results"][0]["page"] == 2


# Firefox


def read_texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


@pytest.fixture
def firefox(default_reranker, pdf_path, tmp_path):
    """Firefox, showing the hits for QUERY. Marionette controls it, since Playwright supports only its own build."""
    if not FIREFOX_PATH:
        pytest.skip("needs firefox on PATH")

    with run_server(default_reranker, paths=[pdf_path]) as client:
        log_path = str(tmp_path / "gecko.log")
        browser = Marionette(
            port=find_free_port(), app="fxdesktop", bin=FIREFOX_PATH, headless=True, gecko_log=log_path
        )
        try:
            browser.start_session()
            browser.navigate(str(client.base_url))
            wait_until(lambda: "1 file" in read_texts(browser, "#scope")[0])
            browser.find_element("id", "query").send_keys(QUERY, Keys.ENTER)
            wait_until(lambda: "Done in" in read_texts(browser, "#status")[0])
            yield browser
        finally:
            browser.quit(in_app=False, clean=True)


def test_firefox_highlights_query_terms(firefox):
    assert read_texts(firefox, "#hits li:first-child mark") == ["harbour"]


def test_firefox_opens_hit_in_viewer(firefox):
    firefox.actions.sequence("key", "keys").send_keys(Keys.ARROW_DOWN + Keys.ENTER).perform()
    wait_until(lambda: read_texts(firefox, "#viewer-title") == ["a.pdf, page 2 (hit 1 of 2)"])

    assert firefox.find_element("css selector", "#page-view img").get_property("naturalHeight") == 2200
    assert len(read_texts(firefox, "#regions span")) == 4
