"""Token ids = those of `sentencepiece` and `transformers`, and a text in parts = the whole text."""

import json
import random
import re
from array import array
from bisect import bisect_right
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import pre_tokenizers

import moezoo
from moezoo.data.chat import Chat
from moezoo.hf.tokenizer_files import portable_tokenizer
from moezoo.tokenizer import tokenizer as parts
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

    def make(*, add_dummy_prefix=True, **config):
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
                add_dummy_prefix=add_dummy_prefix,
                minloglevel=2,
            )
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": templates.LLAMA_2} | config
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return make


def assert_like_transformers(folder):
    ours, theirs = moezoo.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in (*(text.lstrip(" ") for text in CORPUS[:30]), "<s> yes</s> yes<sep>the<new>Zebra"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert ours.apply_chat_template(YES) == theirs.apply_chat_template(YES, tokenize=False)


def reference(folder):
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def assert_first_words_are_like_sentencepieces(folder):
    """Llama 2's authors encode each exchange apart, between BOS and EOS. transformers 5 leaves out its first space."""
    ours, encode = moezoo.load_tokenizer(folder), reference(folder).encode
    for text in (" the other", "   yes", " "):
        assert ours.encode(text, add_special_tokens=False) == encode(text)
    chat = ours.apply_chat_template(YES)
    exchanges = re.findall("<s>(.*?)</s>", chat, re.DOTALL)
    expected = [token for exchange in exchanges for token in (1, *encode(exchange), 2)]
    assert len(exchanges) == 2 and ours.encode(chat, add_special_tokens=False) == expected
    ids, counts = ours._encode(chat, [chat.index("</s>"), len(chat)])
    assert list(ids) == expected and counts == [expected.index(2), len(expected)]


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_dummy_prefix": False}], ids=str)
def test_first_words_match_sentencepiece(llama, options):
    assert_first_words_are_like_sentencepieces(llama(**options))


def test_pieces_merge_by_score_as_in_sentencepiece(llama):
    """As in Mistral's vocabulary, runs of spaces have early ids and the lowest score."""
    path = (folder := llama()) / "tokenizer.model"
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    merged = [piece for piece in model.pieces if piece.type == 1 and len(piece.piece) > 1]
    for piece, score in zip(merged, random.Random(0).sample(range(len(merged)), len(merged)), strict=True):
        piece.score = -score if piece.piece.strip("▁") else -1e9
    path.write_bytes(model.SerializeToString())
    ours, theirs = moezoo.load_tokenizer(folder), reference(folder)
    for text in (*CORPUS, *(" " * indent + "the other" for indent in range(12)), "<0x0A>"):
        text = re.sub("</?s>", "", text)
        assert ours.encode(text) == theirs.encode(text)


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
    assert_first_words_are_like_sentencepieces(folder)


def test_sentencepiece_labels_and_long_texts(llama, monkeypatch):
    tokenizer = moezoo.load_tokenizer(folder := llama())
    [(ids, labels)] = Chat(tokenizer).encode(YES).examples
    assert re.findall(r"\[(.*?)\]", tiny.bracketed(tokenizer, ids, labels)) == ["yes </s>"] * 2
    for legacy in (False, True):
        tiny.edit_json(Path(folder, "tokenizer_config.json"), legacy=legacy)
        assert_parts_give_the_whole(moezoo.load_tokenizer(folder)._backend, monkeypatch)


def test_a_damaged_vocabulary_is_named(llama):
    Path(folder := llama(), "tokenizer.model").write_text("aGk= 0")
    with pytest.raises(moezoo.MoezooError, match=r"tokenizer\.model of .* is damaged or not supported"):
        moezoo.load_tokenizer(folder)


def byte_level(*steps, use_regex=False):
    """Trained with no pattern at all, so that it has merges for any cut that is missed."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=use_regex)])
    backend.add_special_tokens(["<|end|>", "</s>"])
    return backend


def assert_parts_give_the_whole(backend, monkeypatch):
    monkeypatch.setattr(parts, "WINDOW", 512)
    encoder, unbroken = parts.PartEncoder(backend), re.sub("[<>]", "", "".join(CORPUS))
    for text in (
        *CORPUS[:50],
        "".join(CORPUS[:50]),
        unbroken,
        unbroken.replace(" ", ""),
        *(bit * 1500 for bit in BITS),
    ):
        whole = backend.encode(text, add_special_tokens=False)
        ends = [end for _, end in whole.offsets]
        for marks in [range(len(text) + 1), *([[], [random.Random(text).randrange(60)]] * (len(text) < 512))]:
            assert encoder.encode(text, marks) == (array("i", whole.ids), [bisect_right(ends, at) for at in marks])


@pytest.mark.parametrize("pattern", [None, r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"], ids=["gpt-2", "digits in threes"])
def test_parts_give_the_tokens_and_the_offsets_of_the_whole(pattern, monkeypatch):
    step = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    assert_parts_give_the_whole(byte_level(step, use_regex=not pattern), monkeypatch)


@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "single_word", "normalized"])
def test_a_text_is_cut_only_where_its_added_tokens_allow(flag):
    backend = byte_level(use_regex=True)
    backend.add_tokens(
        [tokenizers.AddedToken(text, **{"normalized": False, flag: True}) for text in ("<|e", "es", "ye")]
    )
    encoder = parts.PartEncoder(backend)
    assert all(list(encoder.encode(text)[0]) == backend.encode(text).ids for text in CORPUS)


def deepseek_style(folder, **config):
    """A byte-level vocabulary that adds no BOS itself, under the name of Llama's class."""
    folder.mkdir(exist_ok=True)
    tiny.write_tokenizer(folder)
    tiny.edit_json(
        folder / "tokenizer.json", post_processor={"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
    )
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", **config)
    return folder


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (True, True), (False, False), (None, True)])
def test_the_config_decides_which_tokens_are_added(tmp_path, bos, eos):
    tiny.write_tokenizer(tmp_path)  # this one adds BOS itself
    tiny.edit_json(tmp_path / "tokenizer_config.json", add_bos_token=bos, add_eos_token=eos)
    other = deepseek_style(tmp_path / "other", add_bos_token=bos, add_eos_token=eos)
    for folder, has_bos in ((tmp_path, bos is not False), (other, bool(bos))):
        tokenizer = moezoo.load_tokenizer(folder)
        assert tokenizer.decode(tokenizer.encode("a b")) == "<s>" * has_bos + "a b" + "</s>" * eos


def test_an_exported_deepseek_tokenizer_is_the_same_in_transformers(tmp_path):
    folder = deepseek_style(tmp_path / "adapter", add_bos_token=True, auto_map={})
    expected = moezoo.load_tokenizer(folder).encode(text := "yes, a  b\n数")
    for name, content in portable_tokenizer({file.name: file.read_bytes() for file in folder.iterdir()}).items():
        (folder / name).write_bytes(content)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs.encode(text) == expected == moezoo.load_tokenizer(folder).encode(text)
    assert theirs.decode(expected) == f"<s>{text}"
