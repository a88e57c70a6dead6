"""Fits the pointwise readout's weights.

python benchmarks/calibrate.py TRAIN --out DIR [--pair-types NAME...] [--steps NAME...]
python benchmarks/calibrate.py TRAIN --out DIR --adapter A

The first writes src/sightrank/readouts/pointwise.json. The second fits A's weights, and makes it the default adapter.
TRAIN has the sets pages/, filings/, photos/, captions/, passages/ and languages/. DIR receives journals and the cache.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from first_stages import select_fusion_weights
from groups import GroupBuilder, Groups
from harness import DISK_BUDGET_GB, create_parser
from linear_models import PAGE_L2_WEIGHT, fit_early_exit_threshold, fit_model, fit_stacked_model
from lists import ListEvaluator

from sightrank import Reranker, readouts
from sightrank.config import NO_ADAPTER
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.ranking.cascade import CascadeRanker
from sightrank.ranking.defaults import DEFAULT_ADAPTER_DIRECTORY
from sightrank.scoring.calibration import VERSION, Calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import (
    BIAS,
    CHEAP_SOURCES,
    ENCODER_SOURCES,
    FEATURE_NAMES,
    FeatureSource,
    get_source,
    get_sources,
)
from sightrank.scoring.fitting import fit_refinements
from sightrank.scoring.weights import Weights
from sightrank.vlm.adapter import load_adapter

STEP_NAMES = ("cheap", "full", "refinement", "fusion")
VLM_FEATURES = ("likelihood", "smoothed", "yes_no")
# By pair type, the features whose weights are fitted to order each list.
ORDER_FEATURES = {
    "page": (
        *VLM_FEATURES,
        "words",
        "pairs",
        "named_page",
        "named_caption",
        "proximity",
        "heading",
        "table_rows",
        "length_penalty",
        *FEATURE_NAMES[FeatureSource.TEXT_ENCODER],
    ),
    "text": ("cross_encoder", "chunk_similarity", "proximity"),
    "photo": (*VLM_FEATURES, "picture_match"),
    "caption": (*VLM_FEATURES, "picture_match"),
    "picture pair": ("picture_similarity",),
    "mixed pair": ("picture_similarity", "picture_match"),
}
# By pair type, the features whose weights are fitted to separate answered lists from unanswered ones.
THRESHOLD_FEATURES = {
    "page": ("keyword_match",),
    "text": ("keyword_match", "query_brevity", "text_brevity"),
    "photo": FEATURE_NAMES[FeatureSource.QUERY_FORM],
    "caption": FEATURE_NAMES[FeatureSource.QUERY_FORM],
}
# SigLIP's logit has the same meaning for any query. The cheap features of the other pair types don't.
EARLY_EXIT_PAIR_TYPES = ("photo", "caption")
# By pair type, the features of each refinement.
REFINEMENT_FEATURES = {
    "page": {
        FeatureSource.VLM: VLM_FEATURES,
        # The VLM underrates a table's excerpt, after which a question is less likely than after prose.
        FeatureSource.VLM_EXCERPT: (*FEATURE_NAMES[FeatureSource.VLM_EXCERPT], "table_rows"),
    },
    "photo": {FeatureSource.VLM: VLM_FEATURES},
    "caption": {FeatureSource.VLM: VLM_FEATURES},
}


@dataclass
class Fitter:
    """A fitter of one pair type's models. Each step replaces some of them in `calibration`."""

    evaluator: ListEvaluator
    split_directory: Path
    calibration: Calibration
    pair_type: str

    @property
    def weights(self) -> Weights:
        return self.calibration.weights_by_pair_type[self.pair_type]

    def fit_cheap_models(self) -> None:
        """Fit the prefilter, with its early exit, and for pages the lexical model."""
        cheap_features = self._select_features(CHEAP_SOURCES)
        if cheap_features == ORDER_FEATURES[self.pair_type]:
            return
        groups = self._create_group_builder(cheap_features).build_groups(self.pair_type)
        self._replace_models(prefilter=self._fit_model(cheap_features, groups))
        if self.pair_type == "page":
            lexical_features = self._select_features(CHEAP_SOURCES - ENCODER_SOURCES)
            self._replace_models(lexical=self._fit_model(lexical_features, groups))
        if self.pair_type in EARLY_EXIT_PAIR_TYPES:
            groups = {name: group.select_candidates(self.pair_type, cheap_features) for name, group in groups.items()}
            self._replace_models(early_exit_threshold=fit_early_exit_threshold(self.weights.prefilter, groups))

    def fit_full_models(self) -> None:
        """Fit the model of high effort, and the one that replaces it without encoders."""
        features = ORDER_FEATURES[self.pair_type]
        non_encoder_features = self._select_features(set(FeatureSource) - ENCODER_SOURCES)
        group_builder = self._create_group_builder(features)
        if self.pair_type == "page":
            groups = group_builder.build_contender_groups()
            threshold_features = THRESHOLD_FEATURES["page"]
            self._replace_models(
                full=fit_stacked_model(self.weights.prefilter, VLM_FEATURES, threshold_features, groups),
                without_encoders=fit_stacked_model(self.weights.lexical, VLM_FEATURES, threshold_features, groups),
            )
            return

        groups = group_builder.build_groups(self.pair_type)
        self._replace_models(full=self._fit_model(features, groups))
        if FeatureSource.VLM in get_sources(features):
            # The VLM reads only English, so the groups of other query forms are left out.
            english_groups = {self.pair_type: groups[self.pair_type]}
            model = fit_model(self.pair_type, non_encoder_features, (), english_groups)
            self._replace_models(without_encoders=model)

    def fit_refinement(self, source: FeatureSource) -> None:
        """Fit the refinement from `source`, with the VLM reading that input for every open candidate."""
        zero_model = dict.fromkeys((*REFINEMENT_FEATURES[self.pair_type][source], BIAS), 0.0)
        prior = replace_weights(
            self.calibration, self.pair_type, replace(self.weights, refinement={source: zero_model})
        )
        evaluator = self.evaluator.replace_calibration(prior).with_effort(Effort.MEDIUM)
        labelled_lists = GroupBuilder(evaluator, self.split_directory).build_refinement_lists(self.pair_type, source)

        fitted_calibration = fit_refinements(labelled_lists, prior, PAGE_L2_WEIGHT)
        fitted_refinement = fitted_calibration.weights_by_pair_type[self.pair_type].refinement
        self._replace_models(refinement={**self.weights.refinement, **fitted_refinement})

    def fit_fusion(self) -> None:
        """Select the fusion weights by the prefilter's logits, which every effort starts from."""
        evaluator = self.evaluator.replace_calibration(self.calibration)
        if self.pair_type in REFINEMENT_FEATURES:
            evaluator = evaluator.with_effort(Effort.LOW)
        self._replace_models(fusion=select_fusion_weights(evaluator, self.split_directory, self.pair_type))

    def run_steps(self, step_names: Sequence[str]) -> None:
        if "cheap" in step_names:
            self.fit_cheap_models()
        if "full" in step_names:
            self.fit_full_models()
        if "refinement" in step_names:
            for source in REFINEMENT_FEATURES.get(self.pair_type, ()):
                self.fit_refinement(source)
        if "fusion" in step_names:
            self.fit_fusion()

    def _select_features(self, sources: set[FeatureSource] | frozenset[FeatureSource]) -> tuple[str, ...]:
        return tuple(name for name in ORDER_FEATURES[self.pair_type] if get_source(name) in sources)

    def _create_group_builder(self, feature_names: Sequence[str]) -> GroupBuilder:
        """Create a builder whose contenders get `feature_names` and the threshold's features."""
        names = (*feature_names, *THRESHOLD_FEATURES.get(self.pair_type, ()))
        calibration = build_extraction_calibration(self.calibration, {self.pair_type: names})
        return GroupBuilder(self.evaluator.replace_calibration(calibration), self.split_directory)

    def _fit_model(self, feature_names: Sequence[str], groups: Groups) -> Mapping[str, float]:
        threshold_features = THRESHOLD_FEATURES.get(self.pair_type, ())
        return fit_model(self.pair_type, feature_names, threshold_features, groups)

    def _replace_models(self, **models: object) -> None:
        self.calibration = replace_weights(self.calibration, self.pair_type, replace(self.weights, **models))


def build_extraction_calibration(calibration: Calibration, feature_names: Mapping[str, Sequence[str]]) -> Calibration:
    """Build zero weights, under which every contender gets all the `feature_names` of its pair type."""
    for pair_type, names in feature_names.items():
        prefilter = calibration.weights_by_pair_type[pair_type].prefilter
        weights = Weights(dict.fromkeys(names, 0.0), fusion={"own": 1.0}, prefilter=prefilter)
        calibration = replace_weights(calibration, pair_type, weights)
    return calibration


def replace_weights(calibration: Calibration, pair_type: str, weights: Weights) -> Calibration:
    return replace(calibration, weights_by_pair_type={**calibration.weights_by_pair_type, pair_type: weights})


def install_default_adapter(adapter_directory: Path, calibration: Calibration) -> None:
    """Save the adapter into the package, for pages only, with `calibration` as its weights."""
    adapter = replace(load_adapter(adapter_directory), pair_types=("page",))
    calibration = replace(calibration, adapter=adapter.digest)
    replace(adapter, calibration=json.loads(calibration.to_json())).save(DEFAULT_ADAPTER_DIRECTORY)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="TRAIN")
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--pair-types", nargs="+", choices=ORDER_FEATURES, default=ORDER_FEATURES, metavar="NAME")
    parser.add_argument("--steps", nargs="+", choices=STEP_NAMES, default=STEP_NAMES, metavar="NAME")
    arguments = parser.parse_args()

    reranker = Reranker(
        effort="high",
        adapter=arguments.adapter or NO_ADAPTER,
        cache_dir=arguments.output_directory / "cache",
        disk_gb=DISK_BUDGET_GB,
    )
    ranker = reranker.components.ranker
    assert isinstance(ranker, CascadeRanker)
    ranker = replace(ranker, readout=replace(ranker.readout, uses_format1_pair_types=False))
    evaluator = ListEvaluator(ranker, arguments.output_directory)
    calibration = replace(ranker.readout.calibration, encoders=DEFAULT_ENCODERS, version=VERSION)

    if arguments.adapter:  # it changes only the features of a page's image
        fitter = Fitter(evaluator, arguments.split_directory, calibration, "page")
        fitter.fit_full_models()
        fitter.fit_refinement(FeatureSource.VLM)
        install_default_adapter(arguments.adapter, fitter.calibration)
        return

    for pair_type in arguments.pair_types:
        print(pair_type, flush=True)
        fitter = Fitter(evaluator, arguments.split_directory, calibration, pair_type)
        fitter.run_steps(arguments.steps)
        calibration = fitter.calibration
    Path(readouts.__file__).with_name("pointwise.json").write_text(calibration.to_json())


if __name__ == "__main__":
    main()
