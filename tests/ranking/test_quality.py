"""Fails if the defaults' quality drops. Each floor allows for two questions that another CPU rounds differently."""

import numpy as np
import pytest
from lists import ListEvaluator, build_short_text_dataset
from make_pages import write_generated_set

from sightrank.evaluation.sources import open_dataset
from sightrank.scoring.effort import Effort


def compute_hit_rate(examples, feature_name):
    """Return how often the candidate with the highest value of one feature is relevant."""
    hits = []
    for example in examples:
        best_index = np.argmax([features.values[feature_name] for features in example.features])
        hits.append(example.labels[best_index])
    return np.mean(hits)


@pytest.fixture(scope="module")
def page_evaluation(default_reranker, tmp_path_factory):
    """The evaluation on a generated report, with a seed that no adapter was trained on."""
    directory = tmp_path_factory.mktemp("generated")
    write_generated_set(directory, documents=1, seed=99)
    evaluator = ListEvaluator(default_reranker.components.ranker, directory).with_effort(Effort.HIGH)
    return evaluator.evaluate_dataset("report", open_dataset(str(directory)), fusion=False)


def test_generated_pages_meet_quality_floor(page_evaluation):
    report = page_evaluation.write_report()

    assert report["reranked"]["nDCG@5"] > 0.79 > report["first_stage"]["nDCG@5"]


@pytest.mark.parametrize("feature_name", ["yes_no", "likelihood"])
def test_vlm_feature_alone_meets_quality_floor(page_evaluation, feature_name):
    """The other features could hide a fault in the VLM."""
    assert compute_hit_rate(page_evaluation.build_labelled_lists().values(), feature_name) > 0.66


def test_paraphrased_questions_meet_quality_floor(default_reranker, tmp_path):
    report = default_reranker.evaluate(build_short_text_dataset("paraphrase"), tmp_path, fusion=False)

    assert report["reranked"]["hit@1"] >= 0.85
