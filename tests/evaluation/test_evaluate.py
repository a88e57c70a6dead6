"""`sightrank eval`: its report, its options, and `--fit`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from samples import write_dataset
from serving import run_server

from sightrank import InputError, Reranker
from sightrank.evaluation.sources import open_dataset
from sightrank.evaluation.trec import read_run
from sightrank.scoring.calibration import load_calibration


class TestReport:
    @pytest.fixture(scope="class", params=[True, False], ids=["fusion", "no-fusion"])
    @staticmethod
    def evaluation(request, reranker, tmp_path_factory):
        directory = tmp_path_factory.mktemp("evaluation")
        set_directory = write_dataset(directory / "set")
        reranker.evaluate(set_directory, directory / "output", depth=4, fusion=request.param)
        return SimpleNamespace(
            has_fusion=request.param,
            directory=directory,
            report=json.loads((directory / "output/report.json").read_text()),
            html=(directory / "output/report.html").read_text(),
        )

    @pytest.mark.parametrize(
        ("system", "run_path"), [("first_stage", "set/first_stage.run"), ("reranked", "output/reranked.run")]
    )
    def test_ndcg_matches_trec_eval_on_run_file(self, evaluation, system, run_path):
        ir_measures = pytest.importorskip("ir_measures", reason="trec_eval has no wheel for Linux on Arm")
        qrels = list(ir_measures.read_trec_qrels(str(evaluation.directory / "set/qrels.txt")))
        run = ir_measures.read_trec_run(str(evaluation.directory / run_path))

        expected_ndcg = (ir_measures.nDCG @ 5).calc_aggregate(qrels, run)

        assert evaluation.report[system]["nDCG@5"] == pytest.approx(expected_ndcg)

    def test_run_file_has_order_of_rank(self, evaluation, reranker):
        dataset = open_dataset(str(evaluation.directory / "set"))
        candidate_ids, scores = zip(*dataset.run["q3"], strict=True)
        candidates = [dataset.corpus[candidate_id]() for candidate_id in candidate_ids]
        first_stage_scores = scores if evaluation.has_fusion else None

        result = reranker.rank(dataset.queries["q3"](), candidates, depth=4, first_stage_scores=first_stage_scores)

        scored_list = read_run(evaluation.directory / "output/reranked.run")["q3"]
        expected_ids = [candidate_ids[index] for index in result.ranked_indices]
        assert [candidate_id for candidate_id, _ in scored_list] == expected_ids

    def test_best_possible_order_puts_answer_first(self, evaluation):
        assert evaluation.report["best_possible"]["hit@1"] == 1

    def test_tokens_are_counted(self, evaluation):
        assert evaluation.report["tokens_per_query"] > 0

    def test_report_omits_local_paths(self, evaluation):
        assert str(evaluation.directory) not in json.dumps(evaluation.report)

    def test_report_omits_user_text(self, evaluation):
        assert "kalanium" not in json.dumps(evaluation.report)

    @pytest.mark.parametrize("expected_text", ["<svg", "Largest wins"], ids=["chart", "examples"])
    def test_html_page_has_section(self, evaluation, expected_text):
        assert expected_text in evaluation.html

    def test_html_page_has_no_url(self, evaluation):
        assert "http" not in evaluation.html.replace("http-equiv", "")


def test_command_passes_depth_with_no_fusion(run_eval, set_directory):
    report = run_eval(set_directory, "--depth", 2, "--no-fusion", "--encoders", "none")

    assert report["depth"] == 2
    assert report["fusion"] is False


def test_failed_query_keeps_first_stage_order(run_eval, set_directory):
    corpus_path = set_directory / "corpus.jsonl"
    corpus_path.write_text(corpus_path.read_text().replace('"text": "facts on kalanium"', '"image": "missing.png"'))

    report = run_eval(set_directory, "--depth", 4, "--encoders", "none", expected_exit_code=3)

    assert report["queries"] == 12
    assert report["failure_types"] == {"InputError": 4}
    assert report["per_query"]["q0"]["reranked"] == report["per_query"]["q0"]["first_stage"]
    assert report["per_query"]["q0"]["reranked"] > 0


def test_query_missing_from_run_scores_zero(vlm_reranker, set_directory, output_directory):
    run_path = set_directory / "first_stage.run"
    run_lines = [line for line in run_path.read_text().splitlines() if not line.startswith("q5 ")]
    run_path.write_text("\n".join(run_lines))

    report = vlm_reranker.evaluate(set_directory, output_directory, depth=4)

    assert report["queries"] == 12
    assert report["failures"] == 0
    assert report["per_query"]["q5"]["reranked"] == 0


def test_shuffle_changes_no_pointwise_winner(run_eval, set_directory):
    report = run_eval(set_directory, "--shuffle")

    assert report["shuffle"]["winner_changed"] == 0


def test_shuffle_changes_choice_winners(run_eval, set_directory):
    report = run_eval(set_directory, "--shuffle", "--readout", "choice", "--no-fusion")

    assert report["shuffle"]["winner_changed"] > 0.3


@pytest.mark.parametrize(("has_run", "expected_depth"), [(True, 6), (False, 7)], ids=["run", "no-run"])
def test_depth_none_reranks_every_candidate(vlm_reranker, tmp_path, output_directory, has_run, expected_depth):
    dataset = open_dataset(str(write_dataset(tmp_path / "set", 7)))
    dataset.qrels = {"q0": dataset.qrels["q0"]}
    if not has_run:
        dataset.run = None

    report = vlm_reranker.evaluate(dataset, output_directory, depth=None)

    assert report["depth"] == expected_depth
    assert report["reranked"][f"recall@{expected_depth}"] == 1


def test_numpy_options_are_written_as_json(vlm_reranker, tmp_path, output_directory):
    options = {"depth": np.int64(2), "top_k": np.int64(1), "fusion": np.True_}

    vlm_reranker.evaluate(write_dataset(tmp_path / "set", 6), output_directory, **options)

    report = json.loads((output_directory / "report.json").read_text())
    assert {name: report[name] for name in options} == options


class TestFit:
    def test_fitted_calibration_lowers_calibration_error(self, run_eval, set_directory, tmp_path):
        calibration_path = tmp_path / "fitted.json"

        report = run_eval(set_directory, "--readout", "yes-no", "--fit", calibration_path)
        calibrated_report = run_eval(set_directory, "--readout", "yes-no", "--calibration", calibration_path)

        assert report["fit"]["ece"] < report["ece"]
        assert calibrated_report["ece"] < report["ece"]

    def test_fit_refuses_to_overwrite_other_file(self, run_cli, set_directory, output_directory):
        result = run_cli("eval", set_directory, "--out", output_directory, "--fit", set_directory / "qrels.txt")

        assert result.exit_code == 2

    def test_fit_through_sightrank_server_raises_before_any_work(
        self, vlm_reranker, set_directory, output_directory, readout_requests, tmp_path
    ):
        calibration_path = tmp_path / "fitted.json"

        with run_server(vlm_reranker) as client:
            remote_reranker = Reranker(server=str(client.base_url), encoders="none")
            remote_reranker.rank("owls", ["owls hunt"])  # connects, and shows that the server's requests are recorded
            request_count = len(readout_requests)
            with pytest.raises(InputError, match="another sightrank"):
                remote_reranker.evaluate(set_directory, output_directory, fit=calibration_path)

        assert request_count > 0
        assert len(readout_requests) == request_count
        assert not output_directory.exists()
        assert not calibration_path.exists()

    @pytest.mark.parametrize("has_run", [True, False], ids=["run", "no-run"])
    def test_fit_changes_fusion_weights_only_with_first_stage_run(
        self, vlm_reranker, set_directory, output_directory, tmp_path, has_run
    ):
        if not has_run:
            (set_directory / "first_stage.run").unlink()
        calibration_path = tmp_path / "fitted.json"
        prior_weights = vlm_reranker.components.ranker.calibration.weights_by_pair_type["text"]

        vlm_reranker.evaluate(set_directory, output_directory, depth=4, fit=calibration_path)

        fitted_weights = load_calibration(calibration_path).weights_by_pair_type["text"]
        assert fitted_weights.full != prior_weights.full
        assert (fitted_weights.fusion != prior_weights.fusion) == has_run
