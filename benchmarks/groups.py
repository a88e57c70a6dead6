"""The groups of labelled lists that each pair type's weights are fitted on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import lists
import numpy as np
from lists import PHOTO_QUERY_FORMS, ListEvaluator, open_split_dataset

from sightrank.evaluation.dataset import Dataset
from sightrank.scoring.features import FeatureSource, FeatureVector
from sightrank.scoring.fitting import LabelledList
from sightrank.scoring.weights import LinearModel, compute_logit

IMAGE_QUERY_STEP = 4  # each train photo has four captions
# The VLM sees only this many pages of a list, by the prefilter's order.
ANSWERED_CONTENDER_COUNT = 6
UNANSWERED_CONTENDER_COUNT = 3


@dataclass(frozen=True)
class ListGroup:
    """The lists of one form of query. Each group must reach `TARGET_RATES`."""

    answered_lists: Sequence[LabelledList]
    unanswered_lists: Sequence[LabelledList]

    @classmethod
    def from_answered_lists(cls, answered_lists: Sequence[LabelledList]) -> ListGroup:
        """Derive the unanswered lists by removing the relevant candidates."""
        return cls(answered_lists, [lists.remove_answers(labelled_list) for labelled_list in answered_lists])

    def select_candidates(self, pair_type: str, feature_names: Sequence[str]) -> ListGroup:
        """Return the group with only the candidates of `pair_type` that have all of `feature_names`."""
        return ListGroup(
            filter_candidates(self.answered_lists, pair_type, feature_names),
            filter_candidates(self.unanswered_lists, pair_type, feature_names),
        )

    def add_logit(self, feature_name: str, model: LinearModel) -> ListGroup:
        """Return the group with the logit of `model` as a feature of each candidate that has one."""

        def extend_vector(features: FeatureVector) -> FeatureVector:
            logit = compute_logit(model, features)
            return features if logit is None else features.merge_values({feature_name: logit})

        def extend_lists(labelled_lists: Sequence[LabelledList]) -> list[LabelledList]:
            return [replace(item, features=list(map(extend_vector, item.features))) for item in labelled_lists]

        return ListGroup(extend_lists(self.answered_lists), extend_lists(self.unanswered_lists))

    def find_top_candidates(self, model: LinearModel) -> tuple[list[FeatureVector], list[FeatureVector]]:
        """Return the relevant candidates that `model` ranks first, and the first of each unanswered list."""
        positives = []
        for labelled_list in self.answered_lists:
            top_index = find_top_index(model, labelled_list)
            if labelled_list.labels[top_index]:
                positives.append(labelled_list.features[top_index])

        negatives = []
        for labelled_list in self.unanswered_lists:
            negatives.append(labelled_list.features[find_top_index(model, labelled_list)])
        return positives, negatives


type Groups = Mapping[str, ListGroup]  # by name


@dataclass(frozen=True)
class GroupBuilder:
    """A builder of each pair type's training lists from the sets in `split_directory`."""

    evaluator: ListEvaluator
    split_directory: Path

    def build_groups(self, pair_type: str) -> Groups:
        if pair_type == "page":
            return self._build_page_groups()
        if pair_type == "text":
            return self._build_text_groups()
        if pair_type in ("photo", "caption"):
            return self._build_photo_groups(pair_type)

        photos = open_split_dataset(self.split_directory, "photos")
        dataset = lists.build_image_query_dataset(photos, includes_caption=pair_type == "mixed pair")
        return {pair_type: self._build_group(pair_type, lists.subsample_queries(dataset, IMAGE_QUERY_STEP))}

    def build_contender_groups(self) -> Groups:
        """Build the groups of pages with the VLM's features on the contenders only, since an image takes seconds."""
        pages = open_split_dataset(self.split_directory, "pages")
        answered_lists = self._build_lists("pages", pages, top_k=ANSWERED_CONTENDER_COUNT)
        other_documents = lists.build_other_document_dataset(pages)
        unanswered_lists = self._build_lists("other", other_documents, top_k=UNANSWERED_CONTENDER_COUNT)
        keywords = lists.build_keyword_dataset(pages)
        keyword_lists = self._build_lists("page keywords", keywords, top_k=UNANSWERED_CONTENDER_COUNT)
        return {
            "pages": ListGroup(answered_lists, unanswered_lists),
            "keywords": ListGroup.from_answered_lists(keyword_lists),
        }

    def build_refinement_lists(self, pair_type: str, source: FeatureSource) -> list[LabelledList]:
        """Build the lists for the refinement from `source`. Filings add tables, which the VLM reads as excerpts."""
        dataset_name = f"{pair_type}s"
        dataset = open_split_dataset(self.split_directory, dataset_name)
        labelled_lists = self._build_lists(f"{dataset_name} {source}", dataset)
        if source is FeatureSource.VLM_EXCERPT:
            filings, _ = lists.build_filing_datasets(self.split_directory / "filings")
            labelled_lists += self._build_lists(f"filings {source}", filings, depth=lists.ANSWER_FILING_PAGE_COUNT)
        return labelled_lists

    def _build_page_groups(self) -> Groups:
        pages = open_split_dataset(self.split_directory, "pages")
        answer_filings, wrong_filings = lists.build_filing_datasets(self.split_directory / "filings")

        answered_lists = self._build_lists("pages", pages)
        unanswered_lists = self._build_lists("other", lists.build_other_document_dataset(pages))
        answered_lists += self._build_lists("filings", answer_filings, depth=lists.ANSWER_FILING_PAGE_COUNT)
        unanswered_lists += self._build_lists("wrong", wrong_filings)
        return {
            "pages": ListGroup(answered_lists, unanswered_lists),
            "keywords": self._build_group("page keywords", lists.build_keyword_dataset(pages)),
        }

    def _build_text_groups(self) -> Groups:
        passages = open_split_dataset(self.split_directory, "passages")
        answered_lists = self._build_lists("passages", passages)
        unanswered_lists = self._build_lists("unrelated", lists.build_unrelated_query_dataset(passages))
        groups = {"passages": ListGroup(answered_lists, unanswered_lists)}

        languages = open_split_dataset(self.split_directory, "languages")
        lists_by_query = self.evaluator.build_labelled_lists("languages", languages)
        for language_pair, query_ids in lists.group_by_language_pair(list(lists_by_query)).items():
            groups[language_pair] = ListGroup.from_answered_lists([lists_by_query[query_id] for query_id in query_ids])

        groups["keywords"] = self._build_group("passage keywords", lists.build_keyword_dataset(passages))
        for query_form in ("paraphrase", "keywords"):
            groups[f"short {query_form}"] = self._build_group(query_form, lists.build_short_text_dataset(query_form))
        return groups

    def _build_photo_groups(self, pair_type: str) -> Groups:
        dataset_name = f"{pair_type}s"
        groups = {pair_type: self._build_group(dataset_name, open_split_dataset(self.split_directory, dataset_name))}

        photos = open_split_dataset(self.split_directory, "photos")
        for query_form in PHOTO_QUERY_FORMS:
            dataset = lists.build_photo_query_dataset(photos, query_form)
            if pair_type == "caption":
                dataset = lists.invert_photo_query_dataset(dataset)
            groups[query_form] = self._build_group(f"{pair_type} {query_form}", dataset)
        return groups

    def _build_group(self, journal_name: str, dataset: Dataset) -> ListGroup:
        return ListGroup.from_answered_lists(self._build_lists(journal_name, dataset))

    def _build_lists(self, journal_name: str, dataset: Dataset, **options: int) -> list[LabelledList]:
        return list(self.evaluator.build_labelled_lists(journal_name, dataset, fusion=False, **options).values())


def filter_candidates(
    labelled_lists: Iterable[LabelledList], pair_type: str, feature_names: Sequence[str]
) -> list[LabelledList]:
    def is_selected(features: FeatureVector) -> bool:
        return features.pair_type == pair_type and all(name in features.values for name in feature_names)

    filtered_lists = []
    for labelled_list in labelled_lists:
        indices = [index for index, features in enumerate(labelled_list.features) if is_selected(features)]
        if indices:
            filtered_lists.append(labelled_list.select(indices))
    return filtered_lists


def compute_logits(model: LinearModel, vectors: Iterable[FeatureVector]) -> np.ndarray:
    return np.array([compute_logit(model, features) for features in vectors], float)


def find_top_index(model: LinearModel, labelled_list: LabelledList) -> int:
    return int(compute_logits(model, labelled_list.features).argmax())
