"""The validation of `Reranker`'s options."""

import pytest

from sightrank import InputError, UnreadableError
from sightrank.config import READOUT_NAMES


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("readout", "best"),
        ("dtype", "int4"),
        ("detail", 9),
        ("passes", 2),
        ("memory_gb", 0),
        ("adapter", "a"),
        ("vlm_depth", 0),
    ],
)
def test_constructor_rejects_invalid_option(make_reranker, name, value):
    with pytest.raises(InputError, match=name):
        make_reranker(**{name: value})


@pytest.mark.parametrize("encoders", ["fast", "text", "sound=x", {"text": 3}, 7])
def test_constructor_rejects_invalid_encoders(make_reranker, encoders):
    with pytest.raises(InputError, match="encoders must be"):
        make_reranker(encoders=encoders)


def test_vlm_depth_requires_encoders(make_reranker):
    with pytest.raises(InputError, match="vlm_depth"):
        make_reranker(vlm_depth=16, encoders="none")


@pytest.mark.parametrize("readout", sorted(set(READOUT_NAMES) - {"auto", "supervised"}))
def test_readout_name_selects_that_readout(make_reranker, readout):
    assert make_reranker(readout=readout, encoders="none").rank("red", ["a"]).readout == readout


def test_supervised_readout_requires_known_model(make_reranker):
    with pytest.raises(UnreadableError, match="supervised readout"):
        make_reranker(readout="supervised")
