"""The training and validation examples."""

import pytest
from make_pages import write_generated_set
from samples import build_noise_image, write_jsonl

from sightrank.evaluation.sources import open_dataset
from sightrank.tuning.training_data import build_training_data


@pytest.fixture(scope="module")
def ranker(make_reranker):
    return make_reranker(encoders="none").components.ranker


class TestLabelledPages:
    @pytest.fixture(scope="class")
    @staticmethod
    def set_directory(tmp_path_factory):
        directory = tmp_path_factory.mktemp("set")
        write_generated_set(directory, 5, seed=1)
        return directory

    @pytest.fixture(scope="class")
    @staticmethod
    def data(set_directory, ranker):
        return build_training_data([str(set_directory)], ranker, 0, text_only=False)

    def test_held_out_documents_are_not_trained_on(self, data):
        training_documents = set()
        for example in data.training:
            training_documents.update(
                page.images[0].document_digest for page in (*example.answers, *example.candidates)
            )
        validation_documents = {example.answers[0].images[0].document_digest for example in data.validation}

        assert training_documents
        assert validation_documents
        assert training_documents.isdisjoint(validation_documents)

    def test_synthetic_queries_supplement_labelled_training_queries(self, data):
        assert {example.is_synthetic for example in data.training} == {False, True}

    def test_large_set_is_validated_on_labelled_queries_only(self, data, set_directory):
        assert len(open_dataset(str(set_directory)).judged_query_ids) > 100
        assert not any(example.is_synthetic for example in data.validation)


class TestTextOnly:
    @pytest.fixture(scope="class")
    @staticmethod
    def examples(ranker, tmp_path_factory):
        """The examples from ten photos with two captions each."""
        directory = tmp_path_factory.mktemp("photos")
        photos = []
        for photo_id in range(10):
            build_noise_image(photo_id).save(directory / f"{photo_id}.png")
            photos.append({"id": photo_id, "image": f"{photo_id}.png"})

        queries = []
        qrels_lines = []
        run_lines = []
        for query_id in range(20):
            answer_id, caption_number = divmod(query_id, 2)
            queries.append({"id": query_id, "text": f"photo {answer_id} caption {caption_number}"})
            qrels_lines.append(f"{query_id} 0 {answer_id} 1\n")
            run_lines += [f"{query_id} Q0 {photo_id} 1 1 x\n" for photo_id in range(10)]

        write_jsonl(directory / "corpus.jsonl", photos)
        write_jsonl(directory / "queries.jsonl", queries)
        (directory / "qrels.txt").write_text("".join(qrels_lines))
        (directory / "first_stage.run").write_text("".join(run_lines))
        data = build_training_data([str(directory)], ranker, 0, text_only=True)
        return data.training + data.validation

    def test_candidates_have_no_image(self, examples):
        for example in examples:
            assert not any(candidate.images for candidate in example.candidates)

    def test_query_is_not_among_candidates(self, examples):
        for example in examples:
            assert example.query not in example.candidates

    def test_list_has_one_answer(self, examples):
        assert {sum(example.labels) for example in examples} == {1}

    def test_answer_is_caption_of_same_photo(self, examples):
        for example in examples:
            assert example.answers[0].text.split()[:2] == example.query.text.split()[:2]
