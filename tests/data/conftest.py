from datetime import datetime
from pathlib import Path

import pytest

from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.hf.source import Source
from moezoo.recipe import DataSettings
from tests import tiny


@pytest.fixture
def encoder(tmp_path):
    def make(*, own=tiny.CHATML, now=datetime(2031, 4, 5), context=2**20, **settings):
        (folder := tmp_path / "tokenizer").mkdir(exist_ok=True)
        tiny.write_tokenizer(folder, own)
        return Encoder(Source(folder).files, "tiny", tiny.VOCAB, DataSettings(**settings), now, context)

    return make


@pytest.fixture
def learned(encoder):
    """Each example of some records, or of a file's bytes, as text with brackets around what is labelled."""

    def show(content, name="data.jsonl", **settings):
        Path(name).write_bytes(content) if isinstance(content, bytes) else tiny.write_lines(Path(name), content)
        made = encoder(**settings)
        return [tiny.bracketed(made.tokenizer, *example) for example in load_data(name, made).examples]

    return show
