"""`extract_image_texts` and its thread pool."""

import threading
from contextlib import closing

import pytest
from scans import build_photo, build_text_image, open_image

from sightrank._util.scheduling import OperationCancelledError, use_scheduler, yield_to_scheduler
from sightrank.documents import text_extraction
from sightrank.documents.lazy_image import encode_png
from sightrank.documents.task_pool import TaskPool
from sightrank.documents.text_extraction import extract_image_text, extract_image_texts
from sightrank.errors import InputError

TIMEOUT_SECONDS = 60


class RecordingStore:
    """An `ImageRecordStore` that records the thread of each write."""

    def __init__(self):
        self.records = {}
        self.writing_threads = []

    def get_record(self, key):
        return self.records.get(key)

    def put_image_record(self, key, record, image):
        self.writing_threads.append(threading.current_thread())
        self.records[key] = record

    def get_legacy_ocr_text(self, image_digest):
        return ""


@pytest.fixture(autouse=True)
def _use_two_threads(monkeypatch):
    monkeypatch.setattr(text_extraction, "get_thread_count", lambda: 2)


def open_mixed_images():
    return [open_image(image) for image in (build_text_image(), build_photo(1), build_text_image(), build_photo(2))]


def test_texts_and_records_equal_those_of_serial_extraction():
    serial_store = RecordingStore()
    expected_texts = [extract_image_text(image, serial_store) for image in open_mixed_images()]
    store = RecordingStore()

    assert list(extract_image_texts(open_mixed_images(), store)) == expected_texts
    assert store.records == serial_store.records


def test_calling_thread_writes_each_distinct_image_once():
    store = RecordingStore()

    list(extract_image_texts(open_mixed_images(), store))

    assert store.writing_threads == [threading.current_thread()] * 3


def test_error_is_raised_after_the_texts_of_earlier_images(tmp_path):
    truncated_path = tmp_path / "truncated.png"
    truncated_path.write_bytes(encode_png(build_photo(3))[:2000])
    texts = extract_image_texts([open_image(build_text_image()), open_image(truncated_path)], RecordingStore())

    assert "boiler" in next(texts).text
    with pytest.raises(InputError, match=r"truncated\.png"):
        next(texts)


def test_input_is_read_only_a_few_images_ahead():
    images = iter([open_image(build_photo(1))] * 100)

    with closing(extract_image_texts(images, RecordingStore())) as texts:
        next(texts)

    assert len(list(images)) == 92


def test_cancellation_stops_a_running_task_and_calls_the_scheduler_in_the_waiting_thread():
    has_started = threading.Event()
    scheduler_threads = []

    def loop_until_cancelled():
        has_started.set()
        while True:
            yield_to_scheduler()

    def cancel_operation():
        scheduler_threads.append(threading.current_thread())
        raise OperationCancelledError

    with pytest.raises(OperationCancelledError), use_scheduler(cancel_operation), TaskPool(1) as pool:
        future = pool.submit_task(loop_until_cancelled)
        assert has_started.wait(TIMEOUT_SECONDS)
        pool.wait_for_result(future)

    assert isinstance(future.exception(0), OperationCancelledError)
    assert scheduler_threads == [threading.current_thread()]
