"""The features of a query-candidate pair, and the source of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

BIAS = "bias"  # the key of a linear model's intercept
# The default prefilter's logit, which orders the candidates beyond vlm_depth. The spelling is stored in journals.
DEPTH_LIMIT_LOGIT = "guess"

type FeatureValues = dict[str, float]


class Cost(Enum):
    """Whether a source runs on every candidate, or only on those that can reach the top."""

    CHEAP = auto()
    EXPENSIVE = auto()  # one forward pass for each query and candidate


class FeatureSource(StrEnum):
    """What computes a feature. An encoder's value is its role, as in `Reranker(encoders=...)`."""

    DEPTH_LIMIT = "depth_limit"
    LEXICAL = "lexical"
    QUERY_FORM = "query_form"
    LAYOUT = "layout"
    TEXT_ENCODER = "text"
    IMAGE_ENCODER = "picture"
    CROSS_ENCODER = "cross"
    VLM = "vlm"
    VLM_EXCERPT = "vlm_excerpt"  # the VLM, on an excerpt of a page's text instead of its image

    @property
    def cost(self) -> Cost:
        """The cost of computing this source's features."""
        return Cost.EXPENSIVE if self in EXPENSIVE_SOURCES else Cost.CHEAP


ENCODER_SOURCES = frozenset({FeatureSource.TEXT_ENCODER, FeatureSource.IMAGE_ENCODER, FeatureSource.CROSS_ENCODER})
VLM_SOURCES = frozenset({FeatureSource.VLM, FeatureSource.VLM_EXCERPT})
EXPENSIVE_SOURCES = VLM_SOURCES | {FeatureSource.CROSS_ENCODER}
CHEAP_SOURCES = frozenset(FeatureSource) - EXPENSIVE_SOURCES

# These names are keys in calibration files and journals. Any other name belongs to the VLM's readout.
FEATURE_NAMES: Mapping[FeatureSource, tuple[str, ...]] = {
    FeatureSource.DEPTH_LIMIT: (DEPTH_LIMIT_LOGIT,),
    FeatureSource.LEXICAL: ("words", "pairs", "keyword_match", "query_brevity", "text_brevity"),
    FeatureSource.QUERY_FORM: ("keywords", "not_english"),
    FeatureSource.LAYOUT: (
        "named_page",
        "named_caption",
        "proximity",
        "heading",
        "table_rows",
        "length_penalty",
        "numbers",
    ),
    FeatureSource.TEXT_ENCODER: ("opening_similarity", "chunk_similarity"),
    FeatureSource.IMAGE_ENCODER: ("picture_match", "picture_similarity"),
    FeatureSource.CROSS_ENCODER: ("cross_encoder",),
    FeatureSource.VLM_EXCERPT: ("excerpt_likelihood", "excerpt_smoothed", "excerpt_yes_no"),
}
_SOURCE_BY_NAME = {name: source for source, names in FEATURE_NAMES.items() for name in names}


@dataclass(frozen=True)
class FeatureVector:
    """The features of one query-candidate pair, by name. Pairs of one `pair_type` share their weights."""

    pair_type: str
    values: Mapping[str, float]

    @property
    def sources(self) -> set[FeatureSource]:
        """The sources of the features that have a value."""
        return get_sources(self.values)

    def select_sources(self, sources: Iterable[str]) -> FeatureVector:
        """Return a vector with only the features that come from `sources`."""
        selected_sources = set(sources)
        values = {name: value for name, value in self.values.items() if get_source(name) in selected_sources}
        return FeatureVector(self.pair_type, values)

    def merge_values(self, values: Mapping[str, float]) -> FeatureVector:
        """Return a vector that also has `values`, which replace those of the same names."""
        return FeatureVector(self.pair_type, {**self.values, **values})

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the evaluation journal."""
        return {"kind": self.pair_type, "values": dict(self.values)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> FeatureVector:
        """Deserialize the output of `to_dict`."""
        return cls(pair_type=record["kind"], values=record["values"])


def get_source(feature_name: str) -> FeatureSource:
    """Return the source that computes `feature_name`."""
    return _SOURCE_BY_NAME.get(feature_name, FeatureSource.VLM)


def get_sources(*name_groups: Iterable[str]) -> set[FeatureSource]:
    """Return the sources of all the feature names in `name_groups`, such as the keys of some weights."""
    return {get_source(name) for names in name_groups for name in names if name != BIAS}
