"""Makes sure that a resumed run goes on with the examples that it began with, or says how they differ.  N examples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moezoo.checkpoints.checkpoint import Manifest
from moezoo.checkpoints.metrics import read_metrics
from moezoo.console import warn
from moezoo.data.cache import Data
from moezoo.data.examples import Examples
from moezoo.errors import DataError
from moezoo.job.job import PlannedJob, split_digest
from moezoo.job.resume import START_AFRESH, evaluations_decide, spell
from moezoo.recipe import ENCODING_KEYS, value_of
from moezoo.weights.repository import parse_object


def original_split(earlier: Manifest, data: Data) -> tuple[Examples, Examples] | None:
    """Returns the training and the held-out examples of a run that began under the first release, if it is one.

    That release applied `data.eval_fraction` to single examples, and a run keeps its split to its end.
    """
    fraction, seed, count = earlier.recipe.data.eval_fraction, earlier.recipe.train.seed, len(data.examples)
    if not fraction or data.digest != earlier.data_digest:
        return None
    order_N = np.random.RandomState(np.array([seed], np.uint64).view(np.uint32)).permutation(count)
    held_N = np.isin(np.arange(count), order_N[: max(1, round(fraction * count))])
    split = data.examples[~held_N], data.examples[held_N]
    return split if earlier.split_digest in (None, split_digest(split[0])) else None


def check_examples(earlier: Manifest, job: PlannedJob) -> bool:
    """Returns whether the training examples have changed, which only `train.check_data = false` allows."""
    if earlier.split_digest is None:  # of the first release, which had no weights
        has_other_draw = any(source.weight != 1 for source in job.data.sources)
    else:
        has_other_draw = earlier.split_digest != split_digest(job.examples)
    has_changed = job.data.digest != earlier.data_digest or has_other_draw
    if has_changed:
        told = ["the examples are not those of the run.", *_token_counts(earlier, job), *_causes(earlier, job)]
        if job.recipe.data.eval_fraction:
            told.append("Examples that were trained on may now be held out, which flatters the evaluation loss.")
    elif evaluations_decide(job.recipe) and job.eval_digest != earlier.eval_digest:
        told = ["data.eval has changed, and it decides the result. Earlier losses will not compare with later ones."]
        told += _changes_in_moezoo(earlier, job)
    else:
        return False
    if job.recipe.train.check_data:
        raise DataError(
            f"Cannot resume: {' '.join(told)}\nGo on with the new examples with --set train.check_data=false, "
            f"undo any edit, {START_AFRESH}. moezoo export still takes the run's checkpoints."
        )
    warn(f"Going on, as train.check_data is false, although {' '.join(told)}")
    return has_changed


def _token_counts(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    lines = read_metrics(Path(job.recipe.output.dir or "").expanduser())
    lines = [line for line in lines if "completion_tokens" not in line]  # sampled tokens say nothing of the data
    logged = {line["step"]: (line.get("tokens"), line["label_tokens"]) for line in lines if "label_tokens" in line}
    for number, step in enumerate(job.steps[: earlier.step], 1):
        if (before := logged.get(number)) and before != (step.tokens, step.label_tokens):
            yield (
                f"Step {number} had {before[0]} tokens, {before[1]} of them learned, and would now have "
                f"{step.tokens} and {step.label_tokens}."
            )
            return


def _causes(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    if job.data.digest == earlier.data_digest:
        yield "A weight in data.train has changed, or data.eval_fraction now holds out others."
        return
    for key in ENCODING_KEYS:
        if (before := value_of(earlier.recipe, key)) != (now := value_of(job.recipe, key)):
            yield f"{key} was {spell(before)} and is now {spell(now)}."
    yield from _changes_in_moezoo(earlier, job)
    named = spell(job.recipe.data.train).strip('"')
    yield f"The data in data.train ({named}), the template or the tokenizer may have been edited."


def _changes_in_moezoo(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    """Names the corrections since the first release that bear on this run's tokens, if that release began it."""
    if earlier.split_digest is not None:
        return
    files = job.blueprint.files
    settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    changes = {
        "each answer of a chat is learned whole, in the context in which it is generated": job.data.report.has_chats,
        "add_bos_token and add_eos_token are honoured": settings.get("add_bos_token") or settings.get("add_eos_token"),
        "SentencePiece models split words as their own library does": "tokenizer.model" in files,
        "a record's masks and labels say what is not learned": True,
    }
    listed = "; ".join(change for change, applies in changes.items() if applies)
    yield f"An earlier moezoo began the run, and some tokens have been corrected since: {listed}."
