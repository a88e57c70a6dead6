"""The search page, the API page and the evaluation report, in headless Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from samples import build_noise_image, build_page_text, write_dataset, write_pdf
from serving import run_server, wait_until, wait_until_indexed

from sightrank import Reranker

CHROMIUM_PATH = shutil.which("chromium")
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PHONE_WIDTH = 360
TIMEOUT_MS = 30_000
DEFAULT_MODEL_TIMEOUT_MS = 180_000  # allows for a slow CPU that another worker shares
IDLE_POLL_INTERVAL_MS = 4000  # as in page.js

LOCAL_URL_PATTERN = re.compile("(blob:)?http://127.0.0.1|data:|file:")
FINAL_STATUS_PATTERN = re.compile("Done in|Nothing is likely")
PDF_NAME = "the annual report of the harbour authority for the year before last, as it was finally approved.pdf"
TEXT_WITH_MARKUP = "Owls <img src=x> hunt at night."
UNANSWERABLE_QUERY = "Which enzyme breaks down lactose?"
API_KEY = "right"

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH and not os.environ.get("CI"), reason="needs chromium on PATH")
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser(reranker):
    reranker.fetch()  # otherwise an encoder would compile within an assertion's timeout
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)


@contextmanager
def open_phone_page(browser):
    """Yield a page in a new context, and check on exit that no script failed and no request left the machine."""
    script_errors = []
    requested_urls = []
    page = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 700})
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: requested_urls.append(request.url))

    yield page

    page.context.close()
    assert not script_errors
    assert all(LOCAL_URL_PATTERN.match(url) for url in requested_urls)


@pytest.fixture(scope="module")
def shared_page(browser):
    with open_phone_page(browser) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """A blank page without routes or stored state. Reusing one context saves starting a renderer for each test."""
    yield shared_page
    try:
        assert_fits_phone(shared_page)
    finally:
        reset_page(shared_page)


def reset_page(page):
    if page.url.startswith("http"):
        origin = page.evaluate("sessionStorage.clear(), location.origin")
        session = page.context.new_cdp_session(page)
        session.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "indexeddb"})
        session.detach()
    page.goto("about:blank")
    page.unroute_all()


@pytest.fixture(scope="module")
def docs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("web") / "docs"
    directory.mkdir()
    write_pdf(directory / PDF_NAME, ["", build_page_text("moon"), build_page_text("harbour")])
    (directory / "<b>.txt").write_text(TEXT_WITH_MARKUP)
    return directory


@pytest.fixture(scope="module")
def default_model_server(docs_directory):
    """A server with the default encoders, for tests that depend on the ranking or on `relevance`. None needs a VLM."""
    with run_server(Reranker(effort="low"), paths=[docs_directory]) as client:
        yield client


@pytest.fixture(scope="module")
def protected_server(reranker, docs_directory):
    """A server with the tiny model, which requires API_KEY."""
    with run_server(reranker, paths=[docs_directory], api_key=API_KEY) as client:
        client.headers["Authorization"] = f"Bearer {API_KEY}"
        wait_until_indexed(client)
        yield client


@pytest.fixture(scope="module")
def upload_server(reranker):
    """A server with the tiny model and no directory."""
    with run_server(reranker) as client:
        yield client


def assert_fits_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH


def submit_input(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


def run_search(page, query, expected_status=FINAL_STATUS_PATTERN):
    submit_input(page, "#query", query)
    expect(page.locator("#status")).to_contain_text(expected_status, timeout=DEFAULT_MODEL_TIMEOUT_MS)


def wait_for_index(page):
    expect(page.locator("#scope")).to_have_text("2 files in docs", timeout=DEFAULT_MODEL_TIMEOUT_MS)


def get_first_hit(page):
    return page.locator("#hits li").first


# Hits and the viewer


@pytest.fixture(scope="module")
def results_page(browser, default_model_server):
    """A page with the hits for "all about the harbour". Tests share it, so they must not search again."""
    with open_phone_page(browser) as page:
        page.goto(str(default_model_server.base_url))
        wait_for_index(page)
        run_search(page, "all about the harbour")
        yield page


@pytest.fixture
def viewer_page(results_page):
    """`results_page`, with the first hit opened by keyboard."""
    results_page.focus("#query")
    results_page.keyboard.press("ArrowDown")
    results_page.keyboard.press("Enter")
    expect(results_page.locator("#viewer-title")).to_contain_text("hit 1 of")

    yield results_page

    if results_page.locator("#page-view.zoomed").count():
        results_page.keyboard.press("z")
    results_page.keyboard.press("Escape")
    assert_fits_phone(results_page)


def test_hit_highlights_query_terms(results_page):
    expect(get_first_hit(results_page).locator("mark")).to_have_text(["harbour"])


def test_page_number_stays_in_viewport_after_long_file_name(results_page):
    page_number = get_first_hit(results_page).locator(".page")
    box = page_number.bounding_box()

    assert page_number.inner_text() == "page 3"
    assert box["x"] + box["width"] < PHONE_WIDTH


def test_viewer_opens_hit_by_keyboard(viewer_page):
    expect(viewer_page.locator("#viewer-title")).to_have_text(f"{PDF_NAME}, page 3 (hit 1 of 4)")


def test_viewer_loads_full_size_image(viewer_page):
    assert viewer_page.locator("#page-view img").evaluate("image => image.naturalHeight") == 2200


def test_viewer_outlines_matching_regions(viewer_page):
    assert viewer_page.locator("#regions span").count() == 4


def test_viewer_shows_previous_page_on_left_arrow(viewer_page):
    viewer_page.keyboard.press("ArrowLeft")
    expect(viewer_page.locator("#viewer-title")).to_have_text(f"{PDF_NAME}, page 2")


def test_viewer_zooms_on_z(viewer_page):
    viewer_page.keyboard.press("z")
    assert viewer_page.locator("#page-view img").bounding_box()["width"] > 900


def test_viewer_shows_next_hit_on_n(viewer_page):
    viewer_page.keyboard.press("n")
    expect(viewer_page.locator("#viewer-title")).to_contain_text("hit 2 of 4")


def test_viewer_closes_on_escape(viewer_page):
    viewer_page.keyboard.press("Escape")
    expect(viewer_page.locator("#viewer")).to_be_hidden()


# Queries and browser history


@pytest.fixture
def search_page(page, default_model_server):
    page.goto(str(default_model_server.base_url))
    wait_for_index(page)
    return page


def test_unanswerable_query_lists_nearest_hits_with_blank_page_last(search_page):
    run_search(search_page, UNANSWERABLE_QUERY, "Nothing is likely to match")

    hits = search_page.locator("#hits li")
    expect(hits).to_have_count(4)
    expect(hits.last.locator(".page")).to_have_text("page 1")


def test_reload_repeats_search(search_page):
    run_search(search_page, "When do owls hunt?")
    search_page.reload()

    snippet = get_first_hit(search_page).locator(".snippet")
    expect(snippet).to_have_text(TEXT_WITH_MARKUP, timeout=DEFAULT_MODEL_TIMEOUT_MS)


def test_back_button_repeats_previous_search(search_page):
    run_search(search_page, UNANSWERABLE_QUERY)
    run_search(search_page, "When do owls hunt?")

    search_page.go_back()

    expect(search_page.locator("#query")).to_have_value(UNANSWERABLE_QUERY)
    expect(search_page.locator("#status")).to_contain_text("Nothing is likely", timeout=DEFAULT_MODEL_TIMEOUT_MS)


def test_incomplete_coverage_is_reported_in_status_line(search_page):
    def add_pending_embeddings(route):
        reply = route.fetch().json()
        reply["coverage"] |= {"is_complete": False, "pending_text_embedding_count": 1200, "pending_ocr_count": 1}
        route.fulfill(json=reply)

    search_page.route("**/v1/search", add_pending_embeddings)

    run_search(search_page, "When do owls hunt?", "hits may be missing: 1 page to run OCR on, 1,200 texts to embed.")


# Quick results


@pytest.fixture
def pending_page(search_page):
    """A page whose quick search has returned, and whose full search never does."""

    def forward_quick_search(route):
        if route.request.post_data_json.get("quick"):
            route.continue_()

    search_page.route("**/v1/search", forward_quick_search)
    run_search(search_page, "moon", "First results")
    return search_page


def test_quick_hits_appear_before_reranking_ends(pending_page):
    expect(get_first_hit(pending_page)).to_contain_text("Checking…")


def test_stop_button_marks_quick_hits_unchecked(pending_page):
    pending_page.click("#stop")
    expect(get_first_hit(pending_page)).to_contain_text("Not checked.")


def test_editing_query_marks_hits_stale_until_next_search(pending_page):
    pending_page.click("#stop")
    pending_page.fill("#query", "all about the harbour")
    expect(pending_page.locator("#hits")).to_have_class("stale")

    pending_page.unroute_all()
    run_search(pending_page, "all about the harbour")

    expect(get_first_hit(pending_page)).to_contain_text("relevance")
    expect(pending_page.locator("#hits")).not_to_have_class("stale")


# Dropped files


@pytest.fixture
def upload_page(page, upload_server):
    page.goto(str(upload_server.base_url))
    expect(page.locator("#status")).to_have_text("Add a file to search.")
    return page


@pytest.fixture
def extensionless_pdf(docs_directory, tmp_path):
    return shutil.copy(docs_directory / PDF_NAME, tmp_path / "report")


@pytest.fixture
def corrupt_image(tmp_path):
    path = tmp_path / "bad.png"
    path.write_bytes(b"junk")
    return path


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Tides rise twice a day.")
    return path


def test_file_list_shows_each_upload_status(upload_page, extensionless_pdf, corrupt_image, tmp_path):
    large_pdf = write_pdf(tmp_path / "large.pdf", [build_page_text("glacier")])
    padding = b"%" + b"x" * 27_000_000 + b"\n"
    large_pdf.write_bytes(large_pdf.read_bytes().replace(b"%%EOF", padding + b"%%EOF"))
    image_path = tmp_path / "a.png"
    build_noise_image(0).save(image_path)

    upload_page.set_input_files("#file-input", [extensionless_pdf, corrupt_image, large_pdf, image_path])

    expected_statuses = ["3 pages", re.compile("bad.png is corrupt"), "Ready", "Ready"]
    expect(upload_page.locator("#file-list .upload-status")).to_have_text(expected_statuses)


def test_duplicate_file_leaves_hits_unchanged(upload_page, extensionless_pdf, docs_directory):
    upload_page.set_input_files("#file-input", [extensionless_pdf])
    run_search(upload_page, "harbour")
    expected_locations = upload_page.locator("#hits .location").all_inner_texts()

    upload_page.set_input_files("#file-input", [docs_directory / PDF_NAME])

    expect(upload_page.locator("#file-list .upload-status").first).to_contain_text("is the same file")
    expect(upload_page.locator("#status")).to_contain_text(FINAL_STATUS_PATTERN)
    expect(upload_page.locator("#hits .location")).to_have_text(expected_locations)


def test_removing_file_removes_its_hits(upload_page, extensionless_pdf, text_file):
    upload_page.set_input_files("#file-input", [extensionless_pdf, text_file])
    run_search(upload_page, "harbour")
    expect(upload_page.locator("#hits li")).to_have_count(4)

    upload_page.get_by_role("button", name="Remove notes.txt").click()

    expect(upload_page.locator("#hits li")).to_have_count(3)


def test_removing_all_files_clears_hits(upload_page, text_file):
    upload_page.set_input_files("#file-input", [text_file])
    run_search(upload_page, "tides")

    upload_page.click("#remove-all-files")

    expect(upload_page.locator("#hits li")).to_have_count(0)


def test_cancelling_upload_removes_file(upload_page, extensionless_pdf):
    upload_page.route("**/v1/files*", lambda route: None)  # the request never completes
    upload_page.set_input_files("#file-input", [extensionless_pdf])

    upload_page.get_by_role("button", name="Cancel report").click()

    expect(upload_page.locator("#status")).to_have_text("Add a file to search.")


def test_reload_restores_only_accepted_files(upload_page, extensionless_pdf, corrupt_image, text_file, tmp_path):
    image_path = tmp_path / "a.png"
    build_noise_image(0).save(image_path)
    duplicate_pdf = shutil.copy(extensionless_pdf, tmp_path / "copy.pdf")
    upload_page.set_input_files("#file-input", [extensionless_pdf, corrupt_image, text_file, duplicate_pdf, image_path])
    upload_page.get_by_role("button", name="Remove notes.txt").click()
    run_search(upload_page, "moon")

    upload_page.reload()

    expect(upload_page.locator("#file-list .name")).to_have_text(["report", "a.png"])
    expect(get_first_hit(upload_page).locator("mark")).to_have_text(["moon"])


def test_removing_file_after_reload_deletes_original_upload(upload_page, upload_server, text_file):
    def get_search_status():
        return upload_server.post("/v1/search", json=search_body).status_code

    upload_page.set_input_files("#file-input", [text_file])
    with upload_page.expect_request("**/v1/search") as request_info:
        run_search(upload_page, "tides")
    search_body = request_info.value.post_data_json

    upload_page.reload()
    expect(upload_page.locator("#file-list .upload-status")).to_have_text(["Ready"])
    assert get_search_status() == 200

    upload_page.click("#remove-all-files")
    wait_until(lambda: get_search_status() == 410)


@pytest.fixture
def expired_upload_page(upload_page, upload_server, extensionless_pdf, text_file):
    """A page with the hits of two files, whose uploads the server has since removed."""
    upload_page.set_input_files("#file-input", [extensionless_pdf, text_file])
    expect(upload_page.locator("#file-list .upload-status")).to_have_text(["3 pages", "Ready"])
    with upload_page.expect_request("**/v1/search") as request_info:
        run_search(upload_page, "harbour")

    for upload_id in request_info.value.post_data_json["files"]:
        upload_server.delete(f"/v1/files/{upload_id}")
    return upload_page


def test_viewer_opens_hit_after_upload_expires(expired_upload_page):
    get_first_hit(expired_upload_page).click()

    expect(expired_upload_page.locator("#viewer-title")).to_have_text("report, page 3 (hit 1 of 4)")
    expect(expired_upload_page.locator("#viewer-error")).to_be_empty()


def test_viewer_uploads_expired_files_only_once(expired_upload_page):
    viewer_title = expired_upload_page.locator("#viewer-title")
    get_first_hit(expired_upload_page).click()
    expect(viewer_title).to_contain_text("hit 1 of 4")
    expired_upload_page.route("**/v1/files*", lambda route: route.abort())

    for hit_number in (2, 3, 4):
        expired_upload_page.keyboard.press("n")
        expect(viewer_title).to_contain_text(f"hit {hit_number} of 4")


def test_search_resumes_after_server_restart(browser, make_reranker, extensionless_pdf):
    # A fake clock can't be uninstalled, so this test has its own context.
    with open_phone_page(browser) as page:
        page.clock.install()
        with run_server(make_reranker()) as client:
            page.goto(str(client.base_url))
            page.set_input_files("#file-input", [extensionless_pdf])
            expect(page.locator("#file-list .upload-status")).to_have_text(["3 pages"])

        submit_input(page, "#query", "moon")
        expect(page.locator("#search-error")).to_contain_text("can't be reached just now")

        with run_server(make_reranker(), port=client.base_url.port):
            page.clock.fast_forward(IDLE_POLL_INTERVAL_MS)
            expect(get_first_hit(page).locator("mark")).to_have_text(["moon"])
            assert_fits_phone(page)


# API keys and server errors


@pytest.mark.parametrize(
    ("api_key", "expected_message"),
    [
        pytest.param("wrong", "wasn't accepted", id="wrong"),
        pytest.param(f"“{API_KEY}”", "curly quotes", id="non-ascii"),
    ],
)
def test_invalid_api_key_shows_error(page, protected_server, api_key, expected_message):
    page.goto(f"{protected_server.base_url}#q=moon")
    submit_input(page, "#api-key", api_key)
    expect(page.locator("#api-key-error")).to_contain_text(expected_message)


def test_corrected_api_key_with_spaces_authorizes_thumbnails(page, protected_server):
    page.goto(f"{protected_server.base_url}#q=moon")
    submit_input(page, "#api-key", "wrong")
    expect(page.locator("#api-key-error")).not_to_be_empty()

    submit_input(page, "#api-key", f" {API_KEY} ")

    expect(get_first_hit(page).locator("img")).to_have_attribute("src", re.compile("blob:"))


def test_proxy_error_page_is_reported_as_unreachable_server(search_page):
    search_page.route("**/v1/search", lambda route: route.fulfill(status=502, body="<html>Bad Gateway</html>"))
    submit_input(search_page, "#query", "moon")
    expect(search_page.locator("#search-error")).to_have_text(re.compile("^The server can't be reached just now"))


# Static pages


def test_api_page_fits_phone(page, protected_server):
    page.goto(f"{protected_server.base_url}/docs")
    expect(page.locator("h1")).to_have_text("sightrank API")
    assert_fits_phone(page)


@pytest.fixture(scope="module")
def report_url(reranker, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    reranker.evaluate(write_dataset(directory / "set"), directory / "output", fusion=False)
    return (directory / "output/report.html").as_uri()


def test_report_counts_queries_by_outcome(page, report_url):
    page.goto(report_url)
    expect(page.locator("body")).to_contain_text(re.compile(r"\d+ got better, \d+ got worse"))


def test_report_shows_rank_change_of_answer(page, report_url):
    page.goto(report_url)
    expect(page.locator("figcaption").first).to_contain_text("The answer that rose: #4 before, #1 after")
