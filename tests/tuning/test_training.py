"""`sightrank tune` on the tiny model: learning, resuming, and what it reports."""

import json
import logging
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from make_pages import write_generated_set
from samples import build_noise_image, build_page_text, write_dataset, write_jsonl, write_pdf

from sightrank import InputError, on_progress, pdf_pages
from sightrank.evaluation import metrics
from sightrank.tuning import trainer, training, training_data, validation
from sightrank.tuning.validation import Validator
from sightrank.vlm.adapter import load_adapter


def write_color_set(directory, query_count=60):
    """Write a set in which the answer is the one text with "red", which no untuned feature prefers."""
    rng = random.Random(0)
    answers = [{"id": f"a{index}", "text": f"{index} red"} for index in range(query_count)]
    negatives = [{"id": f"b{index}", "text": f"{index} blue"} for index in range(query_count)]
    run_lines = []
    for index in range(query_count):
        candidate_ids = [f"b{negative_index}" for negative_index in rng.sample(range(query_count), 3)]
        candidate_ids.append(f"a{index}")
        run_lines += [f"q{index} Q0 {candidate_id} 1 {-rank} x\n" for rank, candidate_id in enumerate(candidate_ids)]

    directory.mkdir()
    write_jsonl(directory / "corpus.jsonl", answers + negatives)
    write_jsonl(directory / "queries.jsonl", [{"id": f"q{index}", "text": "A"} for index in range(query_count)])
    (directory / "qrels.txt").write_text("".join(f"q{index} 0 a{index} 1\n" for index in range(query_count)))
    (directory / "first_stage.run").write_text("".join(run_lines))
    return directory


def tune_for_steps(source, output_directory, reranker, step_count, seed=0):
    """Tune with the options of `reranker`, and return the fields of tuning.json."""
    config = training.TuningConfig(minutes=1, steps=step_count, seed=seed)
    return training.tune_adapter([str(source)], output_directory, reranker.components.config, config)


def override_checkpoint_loss(monkeypatch, loss):
    validate_checkpoint = Validator.validate_checkpoint

    def validate_with_fixed_loss(validator):
        result = validate_checkpoint(validator)
        return replace(result, metrics=replace(result.metrics, loss=loss))

    monkeypatch.setattr(Validator, "validate_checkpoint", validate_with_fixed_loss)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_tune(run_cli):
    """A function that runs `sightrank tune` without encoders."""

    def run_command(source, output_directory, *flags):
        return run_cli("tune", source, "--out", output_directory, "--encoders", "none", *flags)

    return run_command


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    page_texts = [build_page_text(f"{word} and its {word}s") for word in ("moon", "sea", "hill", "owl", "kiln")]
    return write_pdf(tmp_path_factory.mktemp("documents") / "a.pdf", page_texts)


class TestLearning:
    # At a learning rate of 3e-3, choice converges late or never, depending on the seed and on the CPU's rounding.
    # At 1e-3 it converges between steps 200 and 300.
    @pytest.fixture(scope="class", params=[("pointwise", 3e-3, 60), ("choice", 1e-3, 350)], ids=["pointwise", "choice"])
    @staticmethod
    def tuning(request, make_reranker, tmp_path_factory):
        readout, learning_rate, step_count = request.param
        directory = tmp_path_factory.mktemp("learning")
        set_directory = write_color_set(directory / "set")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "_LEARNING_RATE", learning_rate)
            tune_for_steps(set_directory, directory / "output", make_reranker(readout=readout), step_count)
        return SimpleNamespace(
            readout=readout,
            record=json.loads((directory / "output/tuning.json").read_text()),
            reranker=make_reranker(adapter=directory / "output"),
        )

    def test_validation_accuracy_is_high(self, tuning):
        assert tuning.record["after"]["hit@1"] > 0.9

    def test_validation_loss_halves(self, tuning):
        assert tuning.record["after"]["loss"] < tuning.record["before"]["loss"] / 2

    def test_saved_adapter_ranks_answer_first(self, tuning):
        hit_count = 0
        for list_index in range(40):
            answer_index = list_index % 4
            texts = [f"{list_index + index} {'red' if index == answer_index else 'blue'}" for index in range(4)]
            hit_count += tuning.reranker.rank("A", texts)[0].index == answer_index

        assert hit_count >= 30  # a random order gives 10

    def test_saved_adapter_selects_its_readout(self, tuning):
        assert tuning.reranker.rank("A", ["0 red", "1 blue"]).readout == tuning.readout


def test_choice_validation_varies_answer_index_for_repeated_query(
    make_reranker, tmp_path, output_directory, monkeypatch
):
    answer_indices = set()
    extract_features = validation.extract_features

    def record_answer_indices(ranker, validation_examples):
        answer_indices.update(example.labels.index(True) for example in validation_examples)
        return extract_features(ranker, validation_examples)

    monkeypatch.setattr(validation, "extract_features", record_answer_indices)
    reranker = make_reranker(readout="choice", encoders="none")

    tune_for_steps(write_color_set(tmp_path / "set"), output_directory, reranker, step_count=1)

    assert answer_indices == {0, 1, 2, 3}


class TestResuming:
    STEP_COUNT = 9

    @pytest.fixture(scope="class")
    @staticmethod
    def run_choice_tuning(make_reranker, tmp_path_factory):
        """A function that tunes on one set, and returns the adapter's digest."""
        set_directory = write_dataset(tmp_path_factory.mktemp("resuming") / "set")
        reranker = make_reranker(readout="choice", encoders="none")

        def run_tuning(output_directory, seed=0):
            tune_for_steps(set_directory, output_directory, reranker, TestResuming.STEP_COUNT, seed)
            return load_adapter(output_directory).digest

        return run_tuning

    @pytest.fixture(scope="class")
    @staticmethod
    def completed_directory(run_choice_tuning, tmp_path_factory):
        directory = tmp_path_factory.mktemp("completed")
        run_choice_tuning(directory)
        return directory

    @pytest.fixture(scope="class")
    @staticmethod
    def interrupted_directory(run_choice_tuning, tmp_path_factory):
        def interrupt_second_half(task, completed_count, total_count):
            if task == "Training" and completed_count > total_count / 2:
                raise KeyboardInterrupt

        directory = tmp_path_factory.mktemp("interrupted")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(training, "_SAVE_INTERVAL_SECONDS", 0)
            with on_progress(interrupt_second_half), pytest.raises(KeyboardInterrupt):
                run_choice_tuning(directory)
        return directory

    def test_interrupted_run_leaves_usable_adapter(self, make_reranker, interrupted_directory):
        result = make_reranker(adapter=interrupted_directory, encoders="none").rank("a", ["b", "c"])

        assert result.readout == "choice"

    def test_interrupted_run_resumes_to_same_adapter(
        self, run_choice_tuning, interrupted_directory, completed_directory, output_directory
    ):
        shutil.copytree(interrupted_directory, output_directory)
        percentages = []

        def record_percentage(task, completed_count, total_count):
            if task == "Training":
                percentages.append(completed_count)

        with on_progress(record_percentage):
            digest = run_choice_tuning(output_directory)

        assert percentages[0] > 50
        assert digest == load_adapter(completed_directory).digest

    def test_other_seed_gives_other_adapter(self, run_choice_tuning, completed_directory, output_directory):
        assert run_choice_tuning(output_directory, seed=1) != load_adapter(completed_directory).digest

    def test_resuming_with_other_seed_raises(self, run_choice_tuning, completed_directory):
        with pytest.raises(InputError, match="other data or settings"):
            run_choice_tuning(completed_directory, seed=1)


def test_validation_loss_is_logged(make_reranker, tmp_path, output_directory, caplog):
    reranker = make_reranker(readout="choice", encoders="none")

    with caplog.at_level(logging.INFO, "sightrank.tuning"):
        tune_for_steps(write_dataset(tmp_path / "set"), output_directory, reranker, step_count=1)

    assert "The validation loss at step 1 is" in caplog.text


def test_useless_adapter_from_unlabelled_pdfs_is_reported(run_cli, tmp_path, output_directory, monkeypatch):
    write_generated_set(tmp_path / "set", 1, seed=0)
    (tmp_path / "set/docs/broken.pdf").write_text("%PDF")
    # Neither the adapter nor the calibration changes.
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0)
    monkeypatch.setattr(Validator, "_build_prior", lambda validator: validator.measure_baseline().calibration)
    monkeypatch.setattr(validation, "_SYNTHETIC_L2_WEIGHT", 1e9)
    monkeypatch.setattr(training_data, "_MAX_VALIDATION_EXAMPLES", 4)

    result = run_cli("tune", tmp_path / "set/docs", "--out", output_directory, "--steps", 1)

    assert result.exit_code == 0
    assert "0 labelled" in result.stdout
    assert "doesn't help" in result.stdout
    assert "broken.pdf" in result.stderr
    assert load_adapter(output_directory).pair_types == ("page",)


def test_pdf_with_blank_page_is_trained_on(run_tune, tmp_path, output_directory):
    page_texts = ["", *map(build_page_text, ["moon", "harbour", "volcano", "orchard"])]
    pdf_path = write_pdf(tmp_path / "manual.pdf", page_texts, (640, 360))

    result = run_tune(pdf_path, output_directory, "--steps", 1, "--json")

    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout)["steps"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "too little"), (["--minutes", 0], "above 0"), (["--readout", "yes-no"], "trains")],
    ids=["single-page", "zero-minutes", "untrainable-readout"],
)
def test_invalid_input_is_rejected(run_tune, tmp_path, output_directory, flags, message):
    pdf_path = write_pdf(tmp_path / "a.pdf", ["only one page, with enough words on it to be read as text " * 3])
    assert len(pdf_pages(pdf_path)) == 1

    result = run_tune(pdf_path, output_directory, *flags)

    assert result.exit_code == 2
    assert message in result.stderr


def test_gain_on_synthetic_queries_is_not_reported_as_better(run_tune, pdf_path, output_directory, monkeypatch):
    monkeypatch.setattr(metrics, "decide_verdict", lambda gains: "better")

    record = json.loads(run_tune(pdf_path, output_directory, "--steps", 1, "--json").stdout)

    assert record["validated_on"]["made"]
    assert record["verdict"] == "no clear difference"


def test_run_that_never_beats_baseline_offers_no_new_adapter(run_tune, pdf_path, output_directory, monkeypatch):
    override_checkpoint_loss(monkeypatch, 1e9)

    result = run_tune(pdf_path, output_directory, "--steps", 1)

    assert result.exit_code == 0
    assert "step 0 was best" in result.stdout
    assert result.stdout.endswith("holds what you started from.\n")


def test_synthetic_queries_never_replace_initial_adapter(
    run_tune, make_reranker, pdf_path, tmp_path, output_directory, monkeypatch
):
    def compute_scores(adapter_directory):
        return make_reranker(adapter=adapter_directory, encoders="none").rank("owls", pdf_pages(pdf_path)).scores

    override_checkpoint_loss(monkeypatch, -1)
    initial_directory = tmp_path / "initial"
    unproven_directory = output_directory / "unproven"

    first_result = run_tune(pdf_path, initial_directory, "--steps", 1)
    second_result = run_tune(pdf_path, output_directory, "--steps", 3, "--adapter", initial_directory)

    assert "unproven" not in first_result.stdout
    assert "step 1 was best" in second_result.stdout
    assert second_result.stdout.endswith(f"--adapter {unproven_directory}\n")
    initial_scores = compute_scores(initial_directory)
    assert compute_scores(output_directory) == initial_scores
    assert compute_scores(unproven_directory) != initial_scores


def test_initial_adapter_for_other_pair_types_is_ignored_with_note(run_tune, adapter_directory, tmp_path):
    set_directory = write_dataset(tmp_path / "set")
    build_noise_image(0).save(set_directory / "a.png")
    write_jsonl(set_directory / "queries.jsonl", [{"id": f"q{index}", "image": "a.png"} for index in range(12)])

    adapter_result = run_tune(set_directory, tmp_path / "from-adapter", "--steps", 1, "--adapter", adapter_directory)
    base_result = run_tune(set_directory, tmp_path / "from-base", "--steps", 1, "--adapter", "none")

    assert "no photo or text to train on" in adapter_result.stderr
    assert "no photo or text to train on" not in base_result.stderr
    assert load_adapter(tmp_path / "from-adapter").digest == load_adapter(tmp_path / "from-base").digest
