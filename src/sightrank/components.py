"""Builds the objects that a reranker's options name: the store, the models, the ranker and the search service."""

import logging
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sightrank._util.digests import hash_values
from sightrank._util.forks import PerProcess
from sightrank._util.threads import set_thread_count
from sightrank.config import RerankerConfig
from sightrank.documents.text_extraction import load_ocr_model
from sightrank.encoders.models import Encoders
from sightrank.encoders.selection import DEFAULT_ENCODERS, EncoderChoice, open_encoders, resolve_encoder_sources
from sightrank.errors import InputError, ModelError, ServerError
from sightrank.model_selection import (
    DEFAULT_CONTEXT_LENGTH,
    ModelSelection,
    ModelSelector,
    has_same_weights,
)
from sightrank.ranking import defaults
from sightrank.ranking.base import Ranker
from sightrank.ranking.cascade import CascadeRanker
from sightrank.readouts import pointwise
from sightrank.readouts.base import Readout, ReadoutConfig
from sightrank.readouts.parity import check_parity
from sightrank.readouts.registry import CheckReport, build_readout, check_readouts, resolve_auto_readout
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.scoring.calibration import Calibration, load_calibration
from sightrank.scoring.effort import Effort, parse_effort
from sightrank.scoring.features import ENCODER_SOURCES
from sightrank.search.index_manager import IndexManager
from sightrank.search.service import SearchService
from sightrank.storage.budget import BYTES_PER_GB, DEFAULT_MEMORY_GB
from sightrank.storage.store import Store
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import Backend, Capabilities, ModelInfo
from sightrank.vlm.batched.backend import BatchedBackend
from sightrank.vlm.lazy import LazyBackend, load_backend
from sightrank.vlm.local import (
    open_reference_backend,
    warm_up_backend,
)

# These modules import httpx, which a local model doesn't need, so the methods import them on demand.
if TYPE_CHECKING:
    from sightrank.ranking.remote import RemoteRanker
    from sightrank.vlm.remote.connection import Connection
    from sightrank.vlm.remote.discovery import ServedModel

logger = logging.getLogger(__name__)


class Components:
    """The parts of one `Reranker`, which the interfaces share. The constructor loads no model, and contacts no server.

    Raises:
        InputError: The encoders and the calibration that `config` names don't fit together.
    """

    def __init__(self, config: RerankerConfig) -> None:
        self.config = config
        cache_directory = None if config.cache_dir is None else Path(config.cache_dir)
        self.store = Store(cache_directory, config.memory_gb, config.disk_gb)
        self.encoders = self._open_encoders()
        self._user_calibration = None
        if config.calibration is not None:
            self._user_calibration = load_calibration(Path(os.path.expanduser(config.calibration)))
            self._user_calibration.check_encoders(self.encoders.names)

        self._effort = parse_effort(config.effort)
        self._selector = ModelSelector(config, self._user_calibration, self.store)
        self._connection = None if config.server is None else _create_connection(config.server, config)
        if self._connection is not None and self._effort is not Effort.LOW:
            self._check_calibration_adapter(None)

        self._lock = PerProcess(threading.RLock)
        self._is_closed = False
        self._rankers: dict[Effort, Ranker] = {}
        self._vlm_ranker: Ranker | None = None  # the rankers at medium and high effort are derived from it
        self._vlm_checkpoint: Checkpoint | None = None  # the one that it was built for
        self._search_service: SearchService | None = None
        self._index_manager: IndexManager | None = None
        set_thread_count(self, config.threads)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The VLM's files, or None if it runs on a server. The first access downloads them."""
        return self._selector.resolve_model().checkpoint

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that applies to the VLM."""
        return self._selector.select_model().adapter

    @property
    def ranker(self) -> Ranker:
        """The ranker at the configured effort."""
        return self.get_ranker(self._effort)

    def get_ranker(self, effort: Effort) -> Ranker:
        """Return the ranker that works at `effort`.

        Above low effort, the first call loads a VLM that the user named, or contacts the server. The default VLM is
        loaded by the first prompt.

        Raises:
            InputError: The options, the adapter and the calibration don't fit together, or don't allow `effort`.
            ModelError: The VLM can't be loaded.
        """
        with self._lock():
            self.check_open()
            self._discard_outdated_rankers()
            if effort not in self._rankers:
                self.config.check_effort(effort)
                self._rankers[effort] = self._open_ranker(effort)
            return self._rankers[effort]

    def resolve_effort(self, effort: str | None) -> Effort:
        """Return the effort of one call, which is the configured one if `effort` is None."""
        return parse_effort(self.config.effort if effort is None else effort)

    @property
    def model_name(self) -> str:
        """The VLM's name. It needs no local model, but it contacts the server."""
        if self._connection is None or (self._effort is Effort.LOW and isinstance(self.ranker, CascadeRanker)):
            return self._selector.model_name
        return self.ranker.model_info.name

    def load_named_model(self) -> None:
        """Build a local ranker, so that conflicting options and a named VLM that can't load fail in the constructor."""
        if self._connection is None:
            self.get_ranker(self._effort)

    def load_models(self) -> None:
        """Download, compile, load and run once every local model that the configured effort may need."""
        self.check_open()
        for encoder in self.encoders.enabled_encoders:
            if self._effort is not Effort.LOW or encoder is not self.encoders.cross:
                encoder.warm_up()
        load_ocr_model()
        if self._connection is None and self._effort is not Effort.LOW:
            warm_up_backend(self._load_vlm_backend(), has_adapter=self.adapter is not None)

    @property
    def search_service(self) -> SearchService:
        """The search that Python, HTTP and MCP share."""
        with self._lock():
            ranker = self.ranker
            if self._search_service is None:
                self._search_service = SearchService(ranker, self.get_ranker)
            return self._search_service

    @property
    def index_manager(self) -> IndexManager:
        """The index in `cache_dir`, or in memory without one."""
        with self._lock():
            self.check_open()
            if self._index_manager is None:
                self._index_manager = IndexManager(self.store.database, self.encoders, self.store)
            return self._index_manager

    @property
    def readout_name(self) -> str:
        """The readout in use, or the configured one if the server hasn't answered yet."""
        ranker = self._rankers.get(self._effort)
        return self.config.readout if ranker is None else ranker.readout_name

    def open_local_backend(self, adapter: Adapter | None) -> Backend:
        """Load the VLM on this machine, with `adapter` merged in."""
        return self._selector.open_backend(adapter)

    def build_cascade(self, backend: Backend, adapter: Adapter | None) -> CascadeRanker:
        """Build a ranker that runs the VLM of `backend`, at the configured effort, or at medium if that is low."""
        model_name = backend.name if isinstance(backend, LazyBackend) else backend.info.name
        readout_config = replace(
            self._build_readout_config(model_name, adapter),
            passes=self.config.passes,
            none_option=self.config.none_option,
        )
        readout = build_readout(self._select_readout_name(backend, adapter), readout_config)
        selection = replace(self._selector.select_model(), adapter=adapter)
        effort = Effort.MEDIUM if self._effort is Effort.LOW else self._effort
        return self._assemble_cascade(backend, readout, selection, model_name, effort)

    def build_default_calibration(self, readout: Readout, adapter: Adapter | None) -> Calibration:
        """Build the calibration that applies to these models if the user gives none."""
        checkpoint = self._selector.select_model().checkpoint
        return defaults.build_default_calibration(readout, adapter, checkpoint, self.encoders.names)

    def check_model(self) -> CheckReport:
        """Test each readout on the model, and compare a batched backend with plain transformers."""
        self.check_open()
        if self._connection is not None:
            return self._check_served_model(self._connection)

        backend = self._load_vlm_backend()
        report = check_readouts(backend)
        if not isinstance(backend, BatchedBackend):
            return report

        readout_config = ReadoutConfig(backend.info.name, max_side=self.config.max_side)
        readout = build_readout(report.auto or pointwise.PointwiseReadout.name, readout_config)
        assert self.checkpoint is not None
        reference_backend = open_reference_backend(self.checkpoint, backend, self.config.max_side)
        # An empty store, so that the first pass is cold and the user's cache stays untouched.
        scratch_store = Store(memory_gb=max(DEFAULT_MEMORY_GB, self.store.memory_cache.budget_bytes / BYTES_PER_GB))
        return replace(report, paths=check_parity(backend.with_store(scratch_store), reference_backend, readout))

    def check_open(self) -> None:
        """Raise `ModelError` if `close` has been called."""
        if self._is_closed:
            raise ModelError("This Reranker is closed. Make a new one.")

    def close(self) -> None:
        """Release the models, the memory cache and the connections."""
        with self._lock():
            self._is_closed = True
            self._discard_rankers()
            self._index_manager = None
        set_thread_count(self, None)
        self.store.close()
        self.encoders = Encoders()
        if self._connection is not None:
            self._connection.close()

    def _open_encoders(self) -> Encoders:
        config = self.config
        encoders = open_encoders(_expand_encoder_paths(config.encoders), config.device_name, config.dtype, self.store)
        if config.vlm_depth and encoders.names.keys() < ENCODER_SOURCES:
            raise InputError("vlm_depth needs the encoders, which pick the candidates. Leave none of them out.")
        return encoders

    def _check_calibration_adapter(self, adapter: Adapter | None) -> None:
        adapter_digest = None if adapter is None else adapter.digest
        if self._user_calibration is not None and self._user_calibration.adapter != adapter_digest:
            raise InputError(
                "The calibration was fitted under another adapter. Fit it again with `sightrank eval --fit`."
            )

    def _discard_outdated_rankers(self) -> None:
        """Discard the rankers if they were built for other weights than the download brought."""
        if self._vlm_ranker is None:
            return
        if not has_same_weights(self._vlm_checkpoint, self._selector.select_model().checkpoint):
            self._discard_rankers()

    def _discard_rankers(self) -> None:
        self._rankers = {}
        self._vlm_ranker = None
        self._search_service = None

    def _open_ranker(self, effort: Effort) -> Ranker:
        if effort is Effort.LOW and not self._forwards_low_effort():
            return self._build_low_effort_cascade()
        if self._vlm_ranker is None:
            selection = self._selector.select_model()
            self._check_calibration_adapter(selection.adapter)
            self._vlm_ranker = self._open_vlm_ranker(selection)
            self._vlm_checkpoint = selection.checkpoint
        return self._vlm_ranker.with_effort(effort)

    def _forwards_low_effort(self) -> bool:
        """Return whether `server` is a sightrank, which ranks at low effort too. No other server is needed for it."""
        if self._connection is None:
            return False
        try:
            return self._discover_model(self._connection).is_sightrank
        except ServerError as error:
            if self._effort is not Effort.LOW:
                raise
            logger.warning('%s With effort="low", this reranker ranks on this machine instead.', error)
            return False

    def _open_vlm_ranker(self, selection: ModelSelection) -> Ranker:
        if self._selector.is_default_model:
            return self.build_cascade(self._selector.create_default_backend(selection), selection.adapter)
        if self._connection is None:
            return self.build_cascade(self.open_local_backend(selection.adapter), selection.adapter)

        model = self._discover_model(self._connection)
        if not model.is_sightrank:
            return self.build_cascade(self._open_remote_backend(self._connection, model), adapter=None)
        config = self.config
        if config.readout != "auto" or config.max_side or config.passes or config.none_option:
            raise InputError(f"{config.server} is a sightrank server, which chooses its own readout and detail.")
        return self._build_remote_ranker(self._connection, model)

    def _load_vlm_backend(self) -> Backend:
        """Return the loaded backend of the rankers above low effort."""
        self._selector.resolve_model()  # first, so that the ranker is built for the weights that are downloaded
        ranker = self.get_ranker(Effort.MEDIUM)
        if not isinstance(ranker, CascadeRanker):
            raise ModelError(f"{self.config.server} is a sightrank server, which runs its own VLM.")
        return load_backend(ranker.backend)

    def _describe_vlm(self) -> ModelInfo:
        if self._connection is None:
            return self._selector.describe_model()
        return self.get_ranker(Effort.MEDIUM).model_info

    def _build_low_effort_cascade(self) -> CascadeRanker:
        """Build a ranker that is the same for every VLM. Its backend only describes the model."""
        selection = self._selector.select_low_effort_weights()
        model_name = self._selector.model_name
        backend = LazyBackend(
            model_name, DEFAULT_CONTEXT_LENGTH, Capabilities, self._describe_vlm, self._load_vlm_backend
        )
        readout_config = self._build_readout_config(model_name, selection.adapter)
        readout = build_readout(pointwise.PointwiseReadout.name, readout_config)
        return self._assemble_cascade(backend, readout, selection, model_name=None, effort=Effort.LOW)

    def _assemble_cascade(
        self, backend: Backend, readout: Readout, selection: ModelSelection, model_name: str | None, effort: Effort
    ) -> CascadeRanker:
        """Add the calibration and the other parts. A user's calibration must be for `model_name`, if that is given."""
        adapter = selection.adapter
        if self._user_calibration is None:
            encoder_names = self.encoders.names
            calibration = defaults.build_default_calibration(readout, adapter, selection.checkpoint, encoder_names)
        else:
            calibration = self._user_calibration.bind_to_readout(readout.calibration, model_name)
        return CascadeRanker(
            backend=backend,
            readout=readout,
            calibration=calibration,
            store=self.store,
            encoders=self.encoders,
            identity=self._build_identity(readout.name, readout.version, adapter),
            vlm_depth=self.config.vlm_depth,
            effort=effort,
        )

    def _select_readout_name(self, backend: Backend, adapter: Adapter | None) -> str:
        if self.config.readout != "auto":
            return self.config.readout
        if adapter:
            return adapter.readout
        if self._selector.is_default_model:
            return pointwise.PointwiseReadout.name
        return resolve_auto_readout(backend, self.store)

    def _build_readout_config(self, model_name: str, adapter: Adapter | None) -> ReadoutConfig:
        if self._user_calibration is None:
            uses_format1_pair_types = defaults.has_format1_calibration(adapter)
        else:
            uses_format1_pair_types = self._user_calibration.version == 1
        return ReadoutConfig(
            model_name=model_name,
            adapter=adapter,
            uses_format1_pair_types=uses_format1_pair_types,
            max_side=self.config.max_side,
        )

    def _build_identity(self, readout_name: str, readout_version: int, adapter: Adapter | None) -> dict[str, object]:
        """Build `Ranker.identity`. Its keys are hashed into journal names, so an unset option adds none."""
        config = self.config
        identity: dict[str, object] = {
            "readout": readout_name,
            "prompts": pointwise.PROMPT_VERSION,
            "detail": config.max_side,
            "passes": config.passes,
            "none_option": config.none_option,
        }
        if readout_version:
            identity["recipe"] = readout_version
        if config.server:  # two servers may give one name to different weights
            identity["server"] = hash_values(config.server)
        if adapter:
            identity["adapter"] = adapter.digest
        if config.vlm_depth:
            identity["vlm_depth"] = config.vlm_depth
        return identity

    def _discover_model(self, connection: Connection) -> ServedModel:
        from sightrank.vlm.remote.discovery import discover_model

        return discover_model(connection, None if self.config.model is None else str(self.config.model))

    def _open_remote_backend(self, connection: Connection, model: ServedModel) -> Backend:
        from sightrank.vlm.remote.backend import open_remote_backend

        return open_remote_backend(connection, model, self.config.max_side, self.store)

    def _build_remote_ranker(self, connection: Connection, model: ServedModel) -> RemoteRanker:
        from sightrank.ranking.remote import READOUT_NAME, RemoteRanker
        from sightrank.ranking.remote_client import SightrankClient

        if self._user_calibration is not None:
            self._user_calibration.check_readout(READOUT_NAME, model.name)
        return RemoteRanker(
            client=SightrankClient(connection, model.name, self.store),
            store=self.store,
            encoders=self.encoders,
            identity=self._build_identity(READOUT_NAME, readout_version=0, adapter=None),
            vlm_depth=self.config.vlm_depth,
            calibration=self._user_calibration,
            effort=self.resolve_effort(None),
        )

    def _check_served_model(self, connection: Connection) -> CheckReport:
        model = self._discover_model(connection)
        if model.is_sightrank:
            return self._build_remote_ranker(connection, model).check_server()
        return check_readouts(self._open_remote_backend(connection, model))


def _create_connection(url: str, config: RerankerConfig) -> Connection:
    from sightrank.vlm.remote.connection import Connection

    return Connection(url, config.concurrency, config.timeout)


def _expand_encoder_paths(choice: EncoderChoice) -> dict[str, str | None]:
    """Return every role's source with `~` expanded, or None for a role that is turned off."""
    sources = resolve_encoder_sources(choice)
    return {role: os.path.expanduser(sources[role]) if role in sources else None for role in DEFAULT_ENCODERS}
