"""The encoders on downloaded weights, against their reference implementations."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from drawings import DRAWINGS, SHAPES, TEXTS

from sightrank import ModelError
from sightrank.documents.images import DecodedImage
from sightrank.encoders.selection import DEFAULT_ENCODERS, open_encoders
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.storage.store import Store


@pytest.fixture(scope="module")
def encoders(default_reranker):
    return default_reranker.components.encoders


def compute_min_reference_cosine(encoder):
    reference = sentence_transformers.SentenceTransformer(encoder.name, model_kwargs={"dtype": "float32"})
    expected = reference.encode([text.strip() for text in TEXTS], normalize_embeddings=True)
    embeddings = np.concatenate(encoder.encode(TEXTS))
    return (embeddings * expected).sum(axis=1).min()


def test_default_text_encoder_matches_sentence_transformers(encoders):
    assert compute_min_reference_cosine(encoders.text) > 0.998


def test_float32_text_encoder_matches_sentence_transformers():
    encoder = open_encoders({"text": "sentence-transformers/all-MiniLM-L6-v2"}, "cpu", "float32", Store()).text

    assert compute_min_reference_cosine(encoder) > 0.9995


def test_cross_encoder_matches_sentence_transformers(encoders):
    reference = sentence_transformers.CrossEncoder(DEFAULT_ENCODERS["cross"])
    expected = reference.predict([("night birds", text.strip()) for text in TEXTS])

    assert encoders.cross.score("night birds", TEXTS) == pytest.approx(expected, abs=0.4)


def test_separator_in_text_is_tokenized_as_text(encoders):
    assert len(encoders.cross.engine.tokenizer.encode("a </s> b").ids) > 5


def test_image_encoder_matches_transformers(encoders):
    directory = find_checkpoint(DEFAULT_ENCODERS["picture"]).directory
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(list(SHAPES), padding="max_length", max_length=64)
    pixels = transformers.AutoImageProcessor.from_pretrained(directory)(DRAWINGS, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(directory)(torch.tensor(tokens.input_ids), **pixels)
    encoder = encoders.image

    image_embeddings = np.array(encoder.encode([DecodedImage(image, "") for image in DRAWINGS]), np.float32)
    text_embeddings = np.array([encoder.encode_query(text) for text in SHAPES])

    logits = encoder.compute_logit(image_embeddings @ text_embeddings.T)
    assert logits == pytest.approx(expected.logits_per_image.numpy(), abs=1)
    cosines = (image_embeddings * expected.image_embeds.numpy()).sum(axis=1)
    assert cosines.min() > 0.993  # a bfloat16 vision graph gives 0.985


def test_threads_sharing_int8_encoder_get_their_own_scores(encoders, disable_inference_cache):
    score_captions = partial(encoders.cross.score, texts=list(SHAPES))

    with ThreadPoolExecutor(3) as pool:
        threaded_scores = list(pool.map(score_captions, SHAPES))

    assert threaded_scores == list(map(score_captions, SHAPES))


def test_cross_encoder_checkpoint_is_rejected_as_text_encoder(make_reranker):
    with pytest.raises(ModelError, match="must be a sentence-transformers model"):
        make_reranker(encoders="text=cross-encoder/ms-marco-MiniLM-L6-v2").rank("a", ["b"])
