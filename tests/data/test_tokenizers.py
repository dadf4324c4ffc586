"""Token ids = those of `transformers`, and a word at a time = the whole text."""

import json
import random
import re
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

import moezoo
from moezoo.data import words
from moezoo.data.chat import Chat
from tests import tiny
from tests.data import templates

YES = [{"role": role, "content": "yes"} for role in ("system", "user", "assistant", "user", "assistant")]
BITS = [*"ab12.'=_é数😀\u0338\0   \n\r\t\x1c\xa0", "e\u0301", "  ", "'s", "yes", "<|end|>", "<|e", "</s>"]
CORPUS = ["".join(random.Random(seed).choices(BITS, k=60)) for seed in range(200)]


def test_tokenizer_matches_transformers(checkpoint):
    ours, theirs = moezoo.load_tokenizer(checkpoint()), transformers.AutoTokenizer.from_pretrained(checkpoint())
    text = "yes, naïve <|end|> 数"
    assert (ours.bos_token_id, ours.eos_token_id, ours.pad_token_id) == (tiny.BOS, tiny.EOS, tiny.EOS)
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text, add_special_tokens=False)) == text
    expected = theirs.apply_chat_template(YES, tokenize=False, add_generation_prompt=True)
    assert ours.apply_chat_template(YES, add_generation_prompt=True) == expected


@pytest.fixture
def llama(own_checkpoint):
    """A checkpoint with a SentencePiece vocabulary alone, trained as Llama's was."""

    def make(**config):
        (folder := own_checkpoint("llama")).joinpath("tokenizer.json").unlink()
        with (folder / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(CORPUS + ["yes the other answer is there"] * 9),
                model_writer=file,
                model_type="bpe",
                vocab_size=400,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                user_defined_symbols=["<sep>"],
                minloglevel=2,
            )
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": templates.LLAMA_2} | config
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return make


def assert_like_transformers(folder):
    ours, theirs = moezoo.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in (*CORPUS[:30], " the other", "<s>yes</s> yes<sep>the<new>Zebra"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert list(Chat(ours).encode(YES).input_ids) == theirs.apply_chat_template(YES)["input_ids"]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_bos_token": True, "legacy": True},
        {"add_bos_token": True, "add_eos_token": True, "legacy": False, "add_prefix_space": False},
        {"pad_token": "<new>", "added_tokens_decoder": {"400": {"content": "<new>", "special": True}}},
    ],
)
def test_a_sentencepiece_vocabulary_matches_transformers(llama, config):
    assert_like_transformers(llama(**config))


def test_llama_2s_own_tokenizer_json_matches_transformers(llama):
    """It puts a space after every special token, which its config says not to."""
    backend = transformers.AutoTokenizer.from_pretrained(folder := llama(add_bos_token=True)).backend_tokenizer
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    backend.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", legacy=False, bos_token="<s>", eos_token="</s>")
    assert_like_transformers(folder)


def test_sentencepiece_labels_and_long_texts(llama, monkeypatch):
    tokenizer = moezoo.load_tokenizer(llama())
    ids, labels, _ = Chat(tokenizer).encode(YES)
    assert re.findall(r"\[(.*?)\]", tiny.bracketed(tokenizer, ids, labels)) == ["yes </s>"] * 2
    monkeypatch.setattr(words, "_BLOCK", 7)
    for text in CORPUS[:30]:
        assert list(tokenizer._words.encode_long(text)) == tokenizer.encode(text, add_special_tokens=False)


def test_a_damaged_vocabulary_is_named(llama):
    Path(folder := llama(), "tokenizer.model").write_text("aGk= 0")
    with pytest.raises(moezoo.MoezooError, match=r"tokenizer\.model of .* is damaged or not supported"):
        moezoo.load_tokenizer(folder)


def byte_level(*steps, use_regex=False, added=()):
    """Trained with no pattern at all, so that it has merges for any cut that is missed."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=use_regex)])
    backend.add_special_tokens(["<|end|>", "</s>", *added])
    return backend


@pytest.mark.parametrize("pattern", [None, *sorted(words._PATTERNS)], ids=["gpt-2", "llama 3", "qwen"])
def test_a_word_at_a_time_gives_the_tokens_and_the_offsets_of_the_whole(pattern):
    step = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    by_word = words.Words(backend := byte_level(step, use_regex=not pattern))
    assert by_word.is_exact

    @settings(max_examples=400)
    @given(st.lists(st.sampled_from(BITS) | st.characters(codec="utf-8"), max_size=40).map("".join))
    def check(text):
        whole, (ids, tokens_by) = backend.encode(text), by_word.encode(text)
        assert list(ids) == whole.ids
        assert all(tokens_by(at) == sum(end <= at for _, end in whole.offsets) for at in range(len(text) + 1))

    check()


def test_any_other_tokenizer_gets_texts_whole():
    assert not words.Words(byte_level()).is_exact
    assert not words.Words(byte_level(pre_tokenizers.Punctuation(), use_regex=True)).is_exact
    assert not words.Words(byte_level(use_regex=True, added=[tokenizers.AddedToken("<r>", rstrip=True)])).is_exact
