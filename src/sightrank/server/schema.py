"""The API's request and response bodies. They accept what Cohere's, Jina's, vLLM's and TEI's clients send."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from sightrank._util import limits
from sightrank.documents.extracted_text import Box
from sightrank.documents.items import InputItem
from sightrank.scoring.effort import EffortName

MAX_DOCUMENTS = limits.MAX_REQUEST_DOCUMENTS
UNIT_ID_PATTERN = r"^([0-9a-f]{64}|[0-9]{1,12})-[0-9]{1,6}$"  # an upload id or a document id, then a unit number
# The discriminator tags below. pydantic inserts them in an error's location, although they are not fields.
UNION_TAGS = frozenset({"string", "object", "parts", "tei"})


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _check_value_is_present(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f'a part of type "{self.type}" needs "{self.type}"')
        return self


_ChatParts = Annotated[list[Part], Field(fail_fast=True)]


def _build_string_union(other_type: object, tag: str) -> Any:
    """Build `str | other_type` as a discriminated union, which reports only the errors of the matching branch."""
    branches = Annotated[str, Tag("string")] | Annotated[other_type, Tag(tag)]  # type: ignore[valid-type]
    return Annotated[branches, Discriminator(lambda value: "string" if isinstance(value, str) else tag)]


_TextOrChatParts = _build_string_union(_ChatParts, "parts")


class Document(InputItem):
    """Any mix of text and images, or a handle alone. An image or PDF is base64, a data URL, or an allowed URL."""

    model_config = ConfigDict(extra="allow")  # for rank_fields

    content: _TextOrChatParts | None = Field(None, description="Chat parts.")  # type: ignore[valid-type]
    handle: str | None = Field(None, description="From /v1/prepare.")

    @property
    def _parts(self) -> list[Part]:
        if isinstance(self.content, str):
            return [Part(type="text", text=self.content)]
        return self.content or []

    def get_texts(self, fields: Sequence[str] | None = None) -> list[str]:
        """Return the values of `fields`, by default "text", followed by the texts of the chat parts."""
        values_by_field = vars(self) | (self.model_extra or {})
        values = [values_by_field.get(field) for field in fields or ["text"]]
        values += [part.text for part in self._parts]
        return [str(value) for value in values if value is not None]

    def get_image_references(self) -> list[str]:
        part_urls = [part.image_url.url for part in self._parts if part.image_url]
        return super().get_image_references() + part_urls


TextOrDocument = _build_string_union(Document, "object")
_Patterns = Annotated[list[Annotated[str, Field(max_length=500)]] | None, Field(max_length=64)]
_Effort = Annotated[
    EffortName | None,
    Field(
        description="low never runs the VLM, medium runs it where it can change the top, and high on every contender. "
        "Default: the server's --effort."
    ),
]


def _build_example_config(**fields: Any) -> ConfigDict:
    """Build a model configuration with one OpenAPI example."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


class RerankOptions(BaseModel):
    """The fields that every format of a rerank request accepts."""

    effort: _Effort = None
    min_relevance: float | None = Field(None, ge=0, le=1, description="Omit results whose relevance is lower.")
    max_tokens_per_doc: int | None = Field(None, ge=0, description="Truncate each text. 0 or null: no limit.")
    max_tokens_per_query: int | None = Field(None, ge=0, description="Truncate the query. 0 or null: no limit.")


class RerankBody(RerankOptions):
    model_config = _build_example_config(
        query="capital of France", documents=["Owls hunt at night.", "Paris is in France."], top_n=1
    ) | ConfigDict(extra="allow")  # the reply's notes name unknown fields

    query: TextOrDocument = Field(description="A string is always text.")  # type: ignore[valid-type]
    documents: list[TextOrDocument] = Field(max_length=MAX_DOCUMENTS, fail_fast=True)  # type: ignore[valid-type]
    model: str | None = Field(None, description="Ignored: the server has one model.")
    top_n: int | None = Field(None, ge=0, description="A smaller value is faster. 0 or null: every document.")
    return_documents: bool | None = Field(None, description="Echo each text. Default: true, except on /v2/rerank.")
    rank_fields: list[str] | None = Field(None, max_length=64, description="The keys that contain a document's text.")
    instruction: str | None = Field(None, max_length=limits.MAX_INSTRUCTION_CHARACTERS)
    first_stage_scores: list[float] | None = Field(None, max_length=MAX_DOCUMENTS, description="One for each document.")

    @field_validator("documents", mode="before")
    @classmethod
    def _wrap_single_document(cls, documents: Any) -> Any:
        """Accept a single document instead of a list, as vLLM does."""
        return [documents] if isinstance(documents, str | dict) else documents

    @field_validator("rank_fields")
    @classmethod
    def _check_fields_are_unique(cls, fields: list[str] | None) -> list[str] | None:
        if fields and len(set(fields)) < len(fields):
            raise ValueError("a field is named twice")
        return fields


class TeiBody(RerankOptions):
    """The request format of Hugging Face's Text Embeddings Inference."""

    query: str
    texts: list[str] = Field(max_length=MAX_DOCUMENTS, fail_fast=True)
    raw_scores: bool | None = Field(False, description="Return log-odds.")
    return_text: bool | None = False
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="The end at which a text over the server's limit is truncated."
    )


class TeiHit(BaseModel):
    index: int
    score: float
    text: str | None = None


def _detect_body_format(body: Any) -> str:
    is_tei_body = isinstance(body, dict) and "texts" in body and "documents" not in body
    return "tei" if is_tei_body else "object"


AnyRerankBody = Annotated[
    Annotated[RerankBody, Tag("object")] | Annotated[TeiBody, Tag("tei")], Discriminator(_detect_body_format)
]


class DocumentText(BaseModel):
    text: str


class RerankHit(BaseModel):
    index: int
    relevance_score: float = Field(description="The sort key, in [0, 1].")
    relevance: float | None = Field(
        None, description="For thresholds. It depends on the query and this document alone."
    )
    unfused_score: float | None = Field(None, description="With first_stage_scores: the score without them.")
    document: DocumentText | None = None


class ModelUsage(BaseModel):
    model: str
    role: str = Field(description="vlm, text, picture or cross.")
    tokens: int


class Usage(BaseModel):
    total_tokens: int = Field(description="Of all the models, including cached inputs.")
    forward_passes: int = Field(description="Prompts to the VLM.")
    models: list[ModelUsage] = Field(description="The models that scored.")


class RerankReply(BaseModel):
    id: str
    model: str = Field(description="The models that scored, separated by commas.")
    results: list[RerankHit] = Field(description="Best first.")
    usage: Usage
    timings: dict[str, float] = Field(description="Seconds for each stage that ran.")
    notes: list[str] = Field(description="The inputs that were truncated, resized or skipped, and the ignored fields.")


class DocumentToPrepare(Document):
    pages: list[int] | None = Field(None, max_length=MAX_DOCUMENTS, description="A PDF's pages to prepare, from 1.")


_TextOrDocumentToPrepare = _build_string_union(DocumentToPrepare, "object")


class PrepareBody(BaseModel):
    model_config = _build_example_config(documents=["Paris is in France."])

    documents: list[_TextOrDocumentToPrepare] = Field(max_length=MAX_DOCUMENTS, fail_fast=True)  # type: ignore[valid-type]
    previews: bool = Field(False, description="Return a JPEG thumbnail of each image or page.")
    defer: bool = Field(False, description="Return the handles at once. The models run at each one's first use.")


class PreparedDocument(BaseModel):
    index: int = Field(description="The index of its document in the request.")
    page: int | None = None
    handle: str
    preview: str | None = None


class PrepareReply(BaseModel):
    handles: list[PreparedDocument]


class SearchBody(BaseModel):
    model_config = _build_example_config(query="What does a family ticket cost?", top_n=3)

    query: TextOrDocument = Field(description="A string, or an object with an image.")  # type: ignore[valid-type]
    top_n: int | None = Field(
        5, ge=0, le=100, validation_alias=AliasChoices("top_n", "top_k"), description="0 or null: up to `depth`."
    )
    depth: int = Field(16, ge=1, le=100, description="The number of candidates that the retriever passes on.")
    min_relevance: float = Field(0, ge=0, le=1)
    include: _Patterns = Field(None, description="Search only the files that match a .gitignore-style pattern.")
    exclude: _Patterns = Field(None, description="Skip the files that match a pattern.")
    instruction: str | None = Field(None, max_length=limits.MAX_INSTRUCTION_CHARACTERS)
    effort: _Effort = None
    wait: bool = Field(False, description="Answer only when the served directories are completely indexed.")
    quick: bool = Field(False, description="Return the prefilter's order at once, with no scores.")
    files: list[str] | None = Field(
        None, max_length=MAX_DOCUMENTS, description="Search these ids from /v1/files instead."
    )

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns


class SearchHit(BaseModel):
    id: str
    file: str
    file_id: str | None = Field(description="For an uploaded file, its id from /v1/files.")
    page: int | None
    label: str = Field(description="Its location, for display: the relative path, and any sheet, row or line.")
    metadata: dict[str, Any]
    score: float | None = Field(description="The sort key.")
    relevance: float | None = Field(description="Under 0.05, it is unlikely to match.")
    snippet: str
    marks: list[tuple[int, int]] = Field(description="The query's terms in the snippet: start and end, in code points.")
    regions: list[Box] = Field(description="The snippet on the page: left, top, right and bottom, from 0 to 1.")
    unit: str = Field(description="For /v1/page. It is valid until the file changes.")
    picture: str | None = Field(description="The URL path of its image. A passage has none.")


class Coverage(BaseModel):
    """What the index doesn't cover yet. A file that has been read is searchable by its text layer and its name."""

    is_complete: bool = Field(description="Whether every count is 0.")
    unread_file_count: int = Field(description="Files that aren't searchable yet.")
    pending_ocr_count: int = Field(description="Pages and images whose text is still to be recognized.")
    pending_text_embedding_count: int = Field(description="Pages and passages that only their terms can retrieve.")
    pending_image_embedding_count: int = Field(description="Pages and images that their appearance can't retrieve.")


class SearchReply(BaseModel):
    results: list[SearchHit] = Field(description="Best first.")
    likely: bool | None = Field(description="Whether any hit is likely to match. Null where there is no relevance.")
    waiting: int = Field(description="The number of files that aren't searchable yet.")
    coverage: Coverage
    timings: dict[str, float] = Field(description="Seconds for each stage that ran.")
    notes: list[str]


class PageBody(BaseModel):
    model_config = _build_example_config(unit="1-5", query="family ticket")

    unit: str = Field(pattern=UNIT_ID_PATTERN, description="A result's unit, or a page's previous or next.")
    query: str = Field("", max_length=10_000, description="Its terms are marked in the text.")
    snippet: str = Field("", max_length=1000, description="Its regions are found on the page.")


class PageReply(BaseModel):
    label: str
    page: int | None
    text: str
    marks: list[tuple[int, int]]
    regions: list[Box]
    picture: str | None
    previous: str | None
    next: str | None


class FileReply(BaseModel):
    id: str = Field(description="New for each upload. Whoever has it can search and remove the file.")
    sha256: str = Field(description="Of the file's bytes.")
    pages: int = Field(description="The number of its pages, images and passages.")
    notes: list[str]


class Status(BaseModel):
    folders: list[str]
    files: int = Field(description="The number of searchable files.")
    waiting: int = Field(description="The number of files that aren't completely indexed yet.")
    percent: int = Field(description="The progress of indexing. It is 100 only when the index is complete.")
    coverage: Coverage
    notes: list[str] = Field(description="What was skipped, and why.")
    error: str | None = Field(description="Why the index on disk is not being kept up to date. Null while it is.")


class Problem(BaseModel):
    message: str
    detail: str = Field(description="A copy of the message, for clients that read this field.")
    type: str
