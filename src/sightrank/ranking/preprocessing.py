"""The first stage of a ranking: turns users' inputs into the content that the models see."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank._util.progress import track_progress
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content, Handle, Input, RerankCandidate, parse_content, validate_text
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.text_extraction import extract_image_texts, extract_provisional_text, release_ocr_model
from sightrank.documents.units import describe_partial_read
from sightrank.errors import InputError, StorageError
from sightrank.ranking.batch import CandidateBatch, CandidateRecord, RankingRequest
from sightrank.readouts.excerpts import exceeds_bytes, truncate_to_bytes, truncate_to_excerpt
from sightrank.storage.origins import build_origins
from sightrank.storage.store import Store
from sightrank.text.normalization import TextForm, collapse_whitespace, format_text


@dataclass(frozen=True)
class Preprocessor:
    """Validates, normalizes, deduplicates and truncates a query and its candidates.

    Attributes:
        store: It caches OCR, and records which file each candidate came from.
        resolve_handle: Returns a handle's content. Its second argument names the input in errors.
        text_form: The normalization that the readout expects.
        max_text_bytes: The UTF-8 length to which text is truncated.
        extracts_image_text: Whether candidates need their text layer or OCR.
        skips_artwork: Whether a PDF page with a usable text layer goes without the OCR of its artwork.
        keeps_every_candidate: Whether blanks and duplicates reach the model too, as in the paper's protocol.
        needs_vlm: Returns whether the VLM would score a candidate.
    """

    store: Store
    resolve_handle: Callable[[Handle, str], Content]
    text_form: TextForm
    max_text_bytes: int
    extracts_image_text: bool = False
    skips_artwork: bool = False
    keeps_every_candidate: bool = False
    needs_vlm: Callable[[Content], bool] = lambda content: True

    def build_batch(self, request: RankingRequest) -> CandidateBatch:
        """Preprocess the query, and the candidates within `request.depth`.

        Raises:
            InputError: An input can't be read or is over a limit, or the query is blank.
        """
        instruction = _normalize_instruction(request.instruction)
        query = self.load_query(request.query)
        batch = CandidateBatch(
            query=self.truncate_text(query),
            records=[],
            instruction=instruction,
            embeddings=request.embeddings,
            first_stage=request.first_stage,
        )
        batch.diagnostics += describe_truncation("the query", query, batch.query)

        candidates = request.candidates[: request.depth]
        records_by_digest: dict[str, CandidateRecord] = {}
        for index, content in enumerate(self.load_candidates(candidates)):
            name = f"candidate {candidates[index].identifier}"
            if content.is_blank and not self.keeps_every_candidate:
                message = f"The {name} is blank, and was put last."
                batch.diagnostics.append(Diagnostic(DiagnosticCode.BLANK_CANDIDATE, message))
                batch.records_by_input.append(None)
                continue

            record = None if self.keeps_every_candidate else records_by_digest.get(content.digest)
            if record is None:
                truncated_content = self.truncate_text(content, batch.query)
                record = CandidateRecord(truncated_content, index, request.cached_features.get(index))
                records_by_digest[content.digest] = record
                batch.records.append(record)
            batch.records_by_input.append(record)

            read_failures = [extracted.read_warning for extracted in content.extracted_texts if extracted.read_warning]
            batch.diagnostics += describe_partial_read(name, read_failures)
            batch.diagnostics += describe_truncation(name, content, record.content)
        return batch

    def load_content(self, value: Input | Handle, name: str) -> Content:
        """Validate one input and normalize its text. `name` identifies it in errors."""
        if isinstance(value, Handle):
            content = self.resolve_handle(value, name)
        else:
            content = parse_content(value, name)
        text = format_text(content.text, self.text_form)
        return content if text == content.text else replace(content, text=text)

    def load_query(self, value: Input | Handle) -> Content:
        """Load a query, and raise `InputError` if it is blank."""
        query = self.load_content(value, "the query")
        if query.is_blank:
            raise InputError("The query is blank.")
        return query

    def load_candidates(self, candidates: Sequence[RerankCandidate], *, defer_ocr: bool = False) -> list[Content]:
        """Load each candidate, with the text of its images unless `defer_ocr` is set."""
        contents = []
        digests_by_id: dict[str, str] = {}
        for candidate in candidates:
            content = self.load_content(candidate.content, f"candidate {candidate.identifier}")
            first_digest = digests_by_id.setdefault(str(candidate.identifier), content.digest)
            if first_digest != content.digest:
                raise InputError(f"Two different candidates have the id {candidate.identifier!r}.")
            contents.append(content)

        if self.extracts_image_text and not defer_ocr:
            with closing(self.add_image_texts(contents)) as read_contents:
                contents = [next(read_contents) for _ in track_progress("Reading pages", contents)]
            release_ocr_model()
        self._record_origins(contents)
        return contents

    def add_image_text(self, content: Content) -> Content:
        """Return `content` with the text layer or OCR of each image."""
        (content,) = self.add_image_texts([content])
        return content

    def add_image_texts(self, contents: Sequence[Content]) -> Generator[Content]:
        """Yield each of `contents` with the text layer or OCR of each image. Several images are read at once."""
        pending_images = [image for content in contents if _lacks_image_text(content) for image in content.images]
        provisional_texts = [self._extract_provisional_text(image) for image in pending_images]
        ocr_images = [image for image, text in zip(pending_images, provisional_texts, strict=True) if text is None]

        with closing(extract_image_texts(ocr_images, self.store.records)) as ocr_texts:
            extracted_texts = (text or next(ocr_texts) for text in provisional_texts)
            for content in contents:
                if _lacks_image_text(content):
                    content = replace(content, extracted_texts=tuple(islice(extracted_texts, len(content.images))))
                yield content

    def truncate_text(self, content: Content, query: Content | None = None) -> Content:
        """Truncate `content.text` to `max_text_bytes`. Content within the limit is returned as the same object.

        A text that the VLM scores keeps its start, so that its cached prefix serves every query. Any other text keeps
        the excerpt that best matches `query`.
        """
        max_bytes = self.max_text_bytes
        if not exceeds_bytes(content.text, max_bytes):
            return content
        if query is not None and not query.images and not content.images and not self.needs_vlm(content):
            return replace(content, text=truncate_to_excerpt(query.text, content.text, max_bytes))
        return replace(content, text=truncate_to_bytes(content.text, max_bytes))

    def _extract_provisional_text(self, image: LazyImage) -> ExtractedText | None:
        return extract_provisional_text(image) if self.skips_artwork else None

    def _record_origins(self, contents: Sequence[Content]) -> None:
        """Record each content's file, so that its cache entries can be removed once the file is deleted."""
        files_by_owner = []
        for content in contents:
            for owner, file in content.files_by_owner:
                files_by_owner.append((owner, file))
                if content.images and content.all_text:  # a page's text embeddings are keyed by its text
                    files_by_owner.append((hash_values(content.all_text), file))
        # If this write fails, so do those of the cache entries, and those get a diagnostic.
        with suppress(StorageError):
            self.store.origins.add(build_origins(files_by_owner, is_handle=False))


def _lacks_image_text(content: Content) -> bool:
    return len(content.extracted_texts) != len(content.images)


def _normalize_instruction(instruction: str | None) -> str | None:
    if instruction is None:
        return None
    instruction = collapse_whitespace(validate_text(instruction, "the instruction"))
    limits.check_limit("The instruction", len(instruction), limits.MAX_INSTRUCTION_CHARACTERS, "characters")
    return instruction


def describe_truncation(name: str, original: Content, truncated: Content) -> list[Diagnostic]:
    """Return a diagnostic if `truncated` has less text than `original`."""
    if truncated.text == original.text:
        return []
    message = f"The text of {name} was cut from {len(original.text):,} to {len(truncated.text):,} characters."
    return [Diagnostic(DiagnosticCode.TRUNCATED_TEXT, message)]
