"""Maps a function over a stream in a thread pool."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T], concurrency: int) -> Generator[R]:
    """Yield the results in input order, with at most `concurrency` items read ahead and in progress."""
    if concurrency == 1:
        yield from map(function, items)
        return

    pool = ThreadPoolExecutor(concurrency)
    try:
        # The item whose result is awaited doesn't count toward `buffersize`.
        yield from pool.map(function, items, buffersize=concurrency - 1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
