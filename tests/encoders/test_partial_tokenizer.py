"""A tokenizer with part of the vocabulary, against the whole one."""

import json

import pytest
from drawings import TEXTS
from hypothesis import example, given
from hypothesis import strategies as st
from tiny_encoders import requires_int8
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from sightrank.encoders.engine import tokenize_inputs
from sightrank.encoders.partial_tokenizer import PartialTokenizer, write_vocabulary
from sightrank.encoders.spec import EncoderSpec

SPECIAL_TOKENS = ["<pad>", "<unk>", "</s>"]
WORDS = " ".join(TEXTS).split()
texts = st.lists(st.sampled_from([*WORDS, *SPECIAL_TOKENS, " ", " "]) | st.text(max_size=3), max_size=12).map("".join)


def serialize(tokenized_inputs):
    return [(tokenized_input.sequence.tolist(), tokenized_input.token_count) for tokenized_input in tokenized_inputs]


@pytest.fixture(scope="module", params=["byte_level_bpe", "padded_bpe", "unigram"])
def tokenizer_pair(request, tmp_path_factory):
    """A whole tokenizer that was trained on TEXTS, and its partial one."""
    options = {"vocab_size": 200, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
    if request.param == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=request.param == "byte_level_bpe"))
        trainer = trainers.BpeTrainer(**options)
    tokenizer.normalizer = normalizers.NFKC()
    is_byte_level = request.param == "byte_level_bpe"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel() if is_byte_level else pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B:1 </s>:1", [("</s>", 2)])
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_tokens(["<table>"])

    directory = tmp_path_factory.mktemp("vocabulary")
    write_vocabulary(json.loads(tokenizer.to_str()), directory)
    spec = EncoderSpec(24, 1, pad_token_id=0, image_size=int(request.param == "padded_bpe"))
    whole_tokenizer = Tokenizer.from_str(tokenizer.to_str())
    spec.configure_tokenizer(whole_tokenizer)
    return whole_tokenizer, PartialTokenizer(lambda name: (directory / name).read_bytes(), spec)


@given(inputs=st.lists(texts | st.tuples(texts, texts), max_size=3))
@example(inputs=[*TEXTS, ""])
def test_partial_tokenizer_equals_whole_one(tokenizer_pair, inputs):
    whole_tokenizer, partial_tokenizer = tokenizer_pair

    assert serialize(partial_tokenizer.tokenize(inputs)) == serialize(tokenize_inputs(whole_tokenizer, inputs))


def test_partial_tokenizer_declines_text_with_added_token(tokenizer_pair):
    _, partial_tokenizer = tokenizer_pair

    assert partial_tokenizer.tokenize(["owls", ("owls", "a<table>b")]) is None


@requires_int8
@pytest.mark.parametrize("role", ["text", "cross"])
def test_default_encoder_tokenizes_alike_with_part_of_its_vocabulary(default_reranker, role):
    engine = getattr(default_reranker.components.encoders, role).engine
    inputs = [*TEXTS, "Совы охотятся ночью. 猫头鹰在夜间捕食 🦉 ﬁ 1111111 </s>", ("Où ?", "À Zürich…")]

    tokenized_inputs = PartialTokenizer(engine._read_file, engine.spec).tokenize(inputs)

    assert serialize(tokenized_inputs) == serialize(tokenize_inputs(engine.tokenizer, inputs))
