"""Selects a reranker's encoders, and the engine that runs each."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from weakref import WeakValueDictionary

from sightrank._util.disk import StrPath, get_user_cache_directory
from sightrank.encoders.config import read_encoder_config
from sightrank.encoders.engine import Engine
from sightrank.encoders.models import CrossEncoder, Encoder, Encoders, ImageEncoder, TextEncoder
from sightrank.encoders.spec import Role
from sightrank.errors import InputError
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.devices import select_default_device, should_compile
from sightrank.storage.store import Store

logger = logging.getLogger(__name__)

DEFAULT_ENCODERS = {
    "text": "ibm-granite/granite-embedding-97m-multilingual-r2",
    "picture": "google/siglip2-base-patch16-224",
    "cross": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
}
type EncoderChoice = str | Mapping[str, StrPath | None]


def resolve_encoder_sources(choice: EncoderChoice) -> dict[str, str]:
    """Resolve the `encoders` option.

    Args:
        choice: "auto", "none", a mapping from role to model, or such a mapping as "text=NAME,cross=none".

    Returns:
        The hub name or directory of each enabled encoder, by role. A role that `choice` omits has its default.

    Raises:
        InputError: `choice` is malformed.
    """
    if choice == "auto":
        return dict(DEFAULT_ENCODERS)
    if choice == "none":
        return {}

    overrides = _parse_overrides(choice) if isinstance(choice, str) else choice
    if not _is_valid_mapping(overrides):
        raise InputError(
            f'encoders must be "auto", "none", or a model or "none" for any of {", ".join(DEFAULT_ENCODERS)}, '
            f'as in "text=NAME,cross=none"; not {overrides!r}.'
        )

    sources = {}
    for role, default_source in DEFAULT_ENCODERS.items():
        source = overrides.get(role, default_source)
        if source is not None and source != "none":
            sources[role] = os.fspath(source)
    return sources


def open_encoders(choice: EncoderChoice, device: str | None, dtype: str, store: Store) -> Encoders:
    """Create the encoders. Nothing is downloaded or loaded until an encoder is used.

    Args:
        choice: The `encoders` option.
        device: A torch device, or None for the fastest available one.
        dtype: "auto", "int8" or the name of a torch dtype.
        store: The store that caches the embeddings.

    Returns:
        The encoders, with None for each disabled role.

    Raises:
        InputError: `choice` is malformed.
    """
    sources = resolve_encoder_sources(choice)
    open_engine = partial(_open_engine, device, dtype)

    def create_encoder[T: Encoder](encoder_class: type[T]) -> T | None:
        if encoder_class.role not in sources:
            return None
        return encoder_class(sources[encoder_class.role], open_engine, store)

    return Encoders(create_encoder(TextEncoder), create_encoder(ImageEncoder), create_encoder(CrossEncoder))


def _parse_overrides(text: str) -> dict[str, str]:
    overrides = {}
    for assignment in text.split(","):
        role, _, source = assignment.partition("=")
        overrides[role.strip()] = source.strip()
    return overrides


def _is_valid_mapping(overrides: object) -> bool:
    if not isinstance(overrides, Mapping):
        return False
    for role, source in overrides.items():
        if role not in DEFAULT_ENCODERS or source == "" or not isinstance(source, str | os.PathLike | None):
            return False
    return True


class _EngineRegistry:
    """The loaded engines. Each is freed with the last encoder that uses it."""

    def __init__(self) -> None:
        self._engines: WeakValueDictionary[Hashable, Engine] = WeakValueDictionary()

    def get_or_load_engine(self, key: Hashable, load_engine: Callable[[], Engine]) -> Engine:
        engine = self._engines.get(key)
        if engine is not None:
            return engine
        return self._engines.setdefault(key, load_engine())  # another thread may have loaded it meanwhile


# Process-wide, so that rerankers with the same encoder share one copy of its weights.
_engine_registry = _EngineRegistry()


def _open_engine(device: str | None, dtype: str, checkpoint: Checkpoint, role: Role) -> Engine:
    # A directory's revision does not cover its subdirectories, one of which holds the pooling settings.
    pooling = read_encoder_config(checkpoint, role).pooling
    key = (checkpoint.revision, pooling, role, device, dtype, get_user_cache_directory())
    return _engine_registry.get_or_load_engine(key, partial(_load_engine, device, dtype, checkpoint, role))


def _load_engine(device: str | None, dtype: str, checkpoint: Checkpoint, role: Role) -> Engine:
    start_time = time.perf_counter()
    device = device or select_default_device(dtype)
    verify = checkpoint.name != DEFAULT_ENCODERS[role]  # the test suite verifies the defaults

    engine: Engine
    if should_compile(checkpoint, device, dtype):
        from sightrank.encoders.openvino_engine import OpenVinoEngine

        engine = OpenVinoEngine(checkpoint, role, verify=verify)
    else:
        from sightrank.encoders.torch_engine import TorchEngine

        engine = TorchEngine(checkpoint, role, device, dtype, verify=verify)

    logger.info(
        "Loaded encoder %s in %.1f s: role=%s, device=%s, dtype=%s, engine=%s",
        checkpoint.name,
        time.perf_counter() - start_time,
        role,
        device,
        engine.dtype,
        engine.name,
    )
    return engine
