"""Builds readouts by name, and selects the one that suits a model."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sightrank._util.digests import hash_values
from sightrank.errors import InputError, UnreadableError
from sightrank.readouts.base import Readout, ReadoutConfig
from sightrank.readouts.paper import ChoiceReadout, YesNoReadout
from sightrank.readouts.parity import ParityCheck
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.readouts.self_check import ReadoutCheck, run_self_check
from sightrank.readouts.supervised import SupervisedReadout, find_prompt_builder
from sightrank.storage.store import Store
from sightrank.vlm.base import SMOLVLM_FAMILIES, Backend, ModelInfo

logger = logging.getLogger(__name__)

# In the order that the self-check tries them. Yes/no is last: alone, it degrades page rankings on small models.
_READOUT_CLASSES: tuple[type[Readout], ...] = (SupervisedReadout, PointwiseReadout, ChoiceReadout, YesNoReadout)
_READOUT_CLASS_BY_NAME = {readout_class.name: readout_class for readout_class in _READOUT_CLASSES}
# The paper's models on which choice beat the first stage. On its smaller ones, Gemma 4 E2B and E4B, it did not.
_LISTWISE_MODELS = re.compile(r"qwen3\.8-27b|jev-27b-vl|gemma-4-(12b|26b|31b)", re.IGNORECASE)


@dataclass(frozen=True)
class CheckReport:
    """The result of `Reranker.check`.

    Attributes:
        model: The model that was checked.
        auto: The readout that `readout="auto"` selects, or None if none works.
        readouts: The self-check of each readout that applies.
        paths: The comparison of the fast path with the plain one, or None if the model has no fast path.
    """

    model: ModelInfo
    auto: str | None
    readouts: list[ReadoutCheck]
    paths: ParityCheck | None = None

    def to_dict(self) -> dict[str, Any]:
        """Serialize for `sightrank check --json`."""
        return {
            "model": self.model.to_dict(),
            "auto": self.auto,
            "readouts": [check.to_dict() for check in self.readouts],
            "paths": self.paths.to_dict() if self.paths else None,
        }


def build_readout(name: str, config: ReadoutConfig) -> Readout:
    """Build a readout.

    Args:
        name: A readout's name, other than "auto".
        config: The settings to build it from.

    Returns:
        A readout whose prompt matches `config.adapter`.

    Raises:
        InputError: The readout doesn't support a setting, or the adapter was tuned for another readout or prompt.
        UnreadableError: `name` is "supervised", and the model is not a known reranker.
    """
    readout_class = _READOUT_CLASS_BY_NAME[name]
    adapter = config.adapter
    if not readout_class.supports_windows and (config.passes or config.none_option):
        raise InputError(f'passes and none_option need readout="{ChoiceReadout.name}", and the readout is {name}.')
    if adapter and adapter.readout != name:
        raise InputError(f"The adapter was tuned for the {adapter.readout} readout, not for {name}.")

    readout = readout_class.from_config(config)
    if adapter and adapter.prompt != readout.prompt_name:
        raise InputError(f"The adapter was tuned on the prompt {adapter.prompt}, which this release doesn't have.")
    return readout


def check_readouts(backend: Backend) -> CheckReport:
    """Run the self-check of every readout that applies to `backend`, and report which one "auto" selects."""
    checks = list(_run_self_checks(backend))
    auto_name = _get_recommended_readout(backend)
    if auto_name is None:
        auto_name = next((check.readout for check in checks if check.works), None)
    return CheckReport(backend.info, auto_name, checks)


def resolve_auto_readout(backend: Backend, store: Store) -> str:
    """Resolve `readout="auto"`.

    Args:
        backend: The model.
        store: Caches the outcome of the self-check.

    Returns:
        The name of the readout that is recommended for the model, or else of the first to pass the self-check.

    Raises:
        UnreadableError: No readout passes.
    """
    recommended_name = _get_recommended_readout(backend)
    if recommended_name is not None:
        return recommended_name

    # A server's model has no revision, and can change under the same name, so its outcome is not cached.
    if not backend.info.revision:
        return _find_working_readout(backend)

    cache_key = hash_values("self-check", backend.info.revision, backend.info.dtype)
    cached_name = store.records.get_record(cache_key)
    if cached_name:
        return str(cached_name)
    name = _find_working_readout(backend)
    store.records.put_record(cache_key, name)
    return name


def _get_recommended_readout(backend: Backend) -> str | None:
    """Return the name of the readout that is known to suit the model, if any."""
    model = backend.info
    if find_prompt_builder(model.name):
        return SupervisedReadout.name
    if _LISTWISE_MODELS.search(model.name) or backend.capabilities.is_decision_model:
        return ChoiceReadout.name
    if model.family in SMOLVLM_FAMILIES:
        return PointwiseReadout.name
    return None


def _find_working_readout(backend: Backend) -> str:
    failures = []
    for check in _run_self_checks(backend):
        if check.works:
            logger.info("The self-check selected the %s readout for %s.", check.readout, backend.info.name)
            return check.readout
        failures.append(f"{check.readout}: {check.reason.rstrip('.')}")
    raise UnreadableError(
        f"No readout passed the self-check on {backend.info.name} ({'; '.join(failures)}). "
        "Use a stronger model, or name a readout to use it anyway."
    )


def _run_self_checks(backend: Backend) -> Iterator[ReadoutCheck]:
    """Check the applicable readouts lazily, in order of preference."""
    readout_classes = list(_READOUT_CLASSES)
    if not find_prompt_builder(backend.info.name):
        readout_classes.remove(SupervisedReadout)
    if backend.capabilities.has_costly_spans:  # pointwise scores spans, so it moves to just before yes/no
        readout_classes.remove(PointwiseReadout)
        readout_classes.insert(readout_classes.index(YesNoReadout), PointwiseReadout)

    config = ReadoutConfig(backend.info.name)
    for readout_class in readout_classes:
        yield run_self_check(backend, readout_class.from_config(config))
