"""Shows what a model will learn from some data. It imports no torch, so that `moezoo data` starts quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby

import numpy as np
from rich.text import Text

from moezoo.console import printable
from moezoo.data.batching import GPU_TOKENS, Step, epoch_steps, padded, real_tokens
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import FATES, Encoder, context_length
from moezoo.data.examples import Example, Examples
from moezoo.data.preferences import PairEncoder
from moezoo.data.prompts import encoder_for
from moezoo.data.records import PairsError
from moezoo.errors import ModelError, counted, some
from moezoo.families import read_config
from moezoo.hf.hub import CONFIG
from moezoo.hf.source import Source
from moezoo.recipe import Recipe, Share, TrainSettings
from moezoo.spec import IGNORE
from moezoo.tokenizer.tokenizer import add_tokens, template_fault, tokens_beyond

SHOWN_EXAMPLES = 3
_LONGEST_RUN = 600  # characters that are shown of one stretch of an example
_PACKED_STEPS = 200  # are enough to tell how full batches are
_SHARED_TOKENS = 2**21  # and these, how much is shared


def read(files: Sequence[str], recipe: Recipe, *, may_be_pairs: bool = False) -> tuple[Data, Encoder]:
    """Reads files as a run would. With `may_be_pairs`, preference pairs are read as DPO would read them."""
    source = Source(recipe.model.name or "", revision=recipe.model.revision)
    name = source.base.name
    config, added = read_config(source.base.json(CONFIG), name), add_tokens(source.files, name, recipe.model)
    adapters = tokens_beyond(source.files, source.without_adapter().files, name) if source.adapter else []
    vocab_size = max([config.vocab_size, *(index + 1 for index in (*adapters, *added.ids.values()))])
    context, fault = context_length(config), template_fault(source)
    arguments = added.files, name, vocab_size, recipe.data, datetime.now(), context, fault
    try:
        data = load_data(files, encoder := encoder_for(recipe)(*arguments).checked())
    except PairsError:
        if not may_be_pairs:
            raise
        data = load_data(files, encoder := PairEncoder(*arguments))
    encoder.warn_past_context(data.examples)
    return replace(data, examples=data.examples.for_model(config.spec(), is_gpu=True)), encoder


def in_brief(data: Data) -> str:
    examples = data.examples
    split = sum(note.count for fate, note in data.report.notes.items() if fate.startswith("split_"))
    learned = f", {examples.label_tokens / examples.tokens:.0%} of them learned" if examples.label_tokens else ""
    return (
        f"{len(examples):,} examples ({some(data.report.shapes)}), {examples.tokens:,} tokens{learned}; "
        f"the longest has {examples.longest():,}"
    ) + (f"; {counted(split, 'chat')} split" if split else "")


def on_mixture(data: Data, epoch: Examples) -> Iterator[str]:
    """Says what each source gives to an epoch, if any has a weight or a limit."""
    if any(source.weight != 1 or source.limit for source in data.sources):
        sources_N = data.sources_of(epoch)
        for number, source in enumerate(data.sources):
            own = epoch[sources_N == number]
            learned = epoch.label_tokens and f", with {own.label_tokens / epoch.label_tokens:.0%} of the learned tokens"
            yield f"{source.path}: {counted(len(own), 'example')} an epoch{learned or ''}"


def on_sharing(steps: Sequence[Step], limit: int, ranks: int, share: Share) -> str:
    """Says what sharing saves in the first steps."""
    if not share:
        return "off"
    steps = steps[: max(1, _SHARED_TOKENS // steps[0].tokens)]
    computed = sum(sum(real_tokens(step.examples, limit, ranks, share)) for step in steps)
    if saved := 1 - computed / sum(step.tokens for step in steps):
        return f"computing shared prefixes once saves {saved:.1%} of the tokens"
    return "the examples have no prefix in common that is worth sharing"


def describe(data: Data, encoder: Encoder, settings: TrainSettings) -> Iterator[Text | str]:
    """Describes the data, in the batches that one GPU would get."""
    report, examples, share, tokens = data.report, data.examples, settings.share_prefixes, settings.micro_batch_tokens
    examples.check_fit("train.micro_batch_tokens", tokens, bool(share))
    micro_batch_tokens = max(GPU_TOKENS, examples.longest(bool(share))) if tokens == "auto" else tokens
    yield printable(f"files      {some(data.names)}: {', '.join(dict.fromkeys(filter(None, report.formats)))}")
    shapes = ", ".join(f"{count:,} {shape}" for shape, count in report.shapes.most_common())
    yield printable(f"records    {report.records:,}: {shapes}")
    for fate in FATES:
        if fate in report.notes:
            yield printable(f"           {report.describe(fate, data.names, encoder.limit)}")
    yield f"examples   {len(examples):,}, with {data.duplicates:,} duplicates"
    learned = examples.label_tokens / examples.tokens
    yield f"tokens     {examples.tokens:,}, of which {examples.label_tokens:,} are learned ({learned:.0%})"

    steps = epoch_steps(examples, settings, 0)
    first = steps[:_PACKED_STEPS]
    sizes = [size for step in first for size in real_tokens(step.examples, micro_batch_tokens, 1, share)]
    real, computed = sum(sizes), sum(padded(size, micro_batch_tokens) for size in sizes)
    yield f"steps      {len(steps):,} an epoch"
    yield (
        f"packing    micro-batches of {micro_batch_tokens:,} tokens are {real / len(sizes) / micro_batch_tokens:.0%} "
        f"full, and padding is {1 - real / computed:.1%} of the computed tokens"
    )
    yield f"sharing    {on_sharing(steps, micro_batch_tokens, 1, share)}"
    lengths_N = examples.documents.lengths_N
    yield f"lengths    median {np.median(lengths_N):,.0f}"
    yield from _histogram(lengths_N)

    for index in np.unique(np.linspace(0, len(examples) - 1, SHOWN_EXAMPLES).astype(int)):
        for role, document in zip(examples[[index]].roles(), examples[[index]].documents, strict=True):
            yield f"\nexample {index + 1:,}{role and f', {role}'}, with what is learned in \u27e6 \u27e7:"
            yield _highlighted(document, encoder)


def _histogram(lengths_N: np.ndarray) -> Iterator[str]:
    shortest = int(lengths_N.min())
    width = -(-(int(lengths_N.max()) - shortest + 1) // 10)
    counts = np.bincount((lengths_N - shortest) // width)
    for row, count in enumerate(counts):
        span = f"{shortest + row * width:,} to {shortest + (row + 1) * width - 1:,}"
        yield f"{span:>24}  {'#' * -(-40 * count // counts.max()):<40}  {count:,}"


def _highlighted(example: Example, encoder: Encoder) -> Text:
    def decode(ids: list[int]) -> str:
        try:
            return encoder.tokenizer.decode(ids)
        except ModelError:  # tokenized data needs no tokenizer
            return "".join(f" {token}" for token in ids)

    ids, text, stop = example.input_ids.tolist(), Text(), 0
    for is_learned, run in groupby([False, *(example.labels[1:] != IGNORE)]):
        start, stop = stop, stop + len(list(run))
        part = decode(ids[:stop])[len(decode(ids[:start])) :]  # alone, a stretch could lose its first space
        if len(part) > _LONGEST_RUN:
            part = f"{part[: _LONGEST_RUN // 2]} ... {part[-_LONGEST_RUN // 2 :]}"
        text.append(*(f"\u27e6{printable(part)}\u27e7", "bold green") if is_learned else (printable(part), "dim"))
    return text
