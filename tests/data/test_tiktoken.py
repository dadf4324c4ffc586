"""A tiktoken vocabulary gives the ids of the `tiktoken` package, in moezoo and, once exported, in `transformers`."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
import transformers

import moezoo
from tests import tiny

# As Kimi's tokenizer has it.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BITS = [*"aabAB12.'é数学のー。😀\u0301\0   \n\r\t\x1c\x85\xa0\xad", "'S", "'ll", "1234", "[EOS]", "<|end|>", "<call>"]
CORPUS = ["".join(random.Random(seed).choices(BITS, k=40)) for seed in range(300)]
# Runs of bytes from anywhere in the texts, so that a wrong split would merge across the end of a word.
RUNS = [text.encode()[start : start + size] for size in (2, 3, 4) for text in CORPUS[:40] for start in range(0, 60, 2)]
RANKS = {token: rank for rank, token in enumerate(dict.fromkeys(filter(None, [bytes([n]) for n in range(256)] + RUNS)))}
SPECIAL = {text: len(RANKS) + n for text, n in {"[BOS]": 0, "[EOS]": 1, "<|end|>": 4, "<call>": 7}.items()}


@pytest.fixture
def folder(own_checkpoint):
    (folder := own_checkpoint("deepseek_v3")).joinpath("tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(token), n) for token, n in RANKS.items()))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": text, "special": text != "<call>"} for text, n in SPECIAL.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": tiny.CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_ids_equal_tiktokens_before_and_after_an_export(folder, tmp_path):
    oracle = tiktoken.Encoding("made", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)
    moezoo.save_pretrained(moezoo.from_pretrained(folder), tmp_path / "export")
    ours, exported = moezoo.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    for text in CORPUS:
        assert ours.encode(text) == exported.encode(text) == oracle.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert ours.eos_token_id == exported.eos_token_id == SPECIAL["[EOS]"]
    assert ours.decode(SPECIAL.values(), skip_special_tokens=True) == "<call>"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("tokenizer_config.json", lambda text: text.replace("TikToken", "Other"), "split pattern is known only"),
        ("tokenizer_config.json", lambda text: text.replace("added_tokens", "other"), "does not list the tokens"),
        ("tiktoken.model", lambda text: text.partition("\n")[2], "lacks some of its tokens"),
    ],
)
def test_a_vocabulary_that_cannot_be_read_exactly_is_refused(folder, file, damage, message):
    (folder / file).write_text(damage((folder / file).read_text()))
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.load_tokenizer(folder)
