"""Opens a frozen teacher, checks that it has the student's vocabulary, and loads it."""

import torch

from moezoo.checkpoint import Manifest
from moezoo.console import warn
from moezoo.data.encoder import context_length
from moezoo.data.examples import without_longer
from moezoo.distributed.sync import on_rank_zero
from moezoo.errors import ModelError, counted
from moezoo.hf.source import Source
from moezoo.load.api import build
from moezoo.load.meta_model import BaseWeights, MetaModel
from moezoo.recipe import changed
from moezoo.run.job import PlannedJob
from moezoo.tokenizer.tokenizer import Tokenizer


def open_teacher(name: str, student: MetaModel, earlier: Manifest | None = None) -> MetaModel:
    """Reads the teacher's config, and checks its tokenizer unless the student is known by its config alone."""
    began = earlier.teacher if earlier else None
    revision = began.revision if began and began.name == name else None  # wherever the branch is now
    try:
        teacher = MetaModel(Source(name, revision=revision), student.device, frozen=True)
    except ModelError as error:
        raise ModelError(f"distill.teacher: {error}") from error
    if student.device.type != "meta":
        _check_vocabulary(student, teacher)
    return teacher


def _check_vocabulary(student: MetaModel, teacher: MetaModel) -> None:
    """Refuses a teacher to which any id is other text. Either model may have spare rows after its last token."""
    names = [(each.source.adapter or each.source.base).name for each in (student, teacher)]
    ours, theirs = (
        {index: token for token, index in Tokenizer(each.files, name)._backend.get_vocab().items()}
        for each, name in zip((student, teacher), names, strict=True)
    )
    rows = [each.model.spec.vocab_size for each in (student, teacher)]
    if differing := [index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index)]:
        first = min(differing)
        texts = [repr(each[first]) if first in each else "no token" for each in (ours, theirs)]
        cause = (
            f"they differ in {counted(len(differing), 'token')}. Id {first} is {texts[0]} to the student, and "
            f"{texts[1]} to the teacher"
        )
    elif rows[0] != rows[1] and min(rows) <= max(ours):
        cause = f"the tokenizer has {max(ours) + 1:,} ids, the student {rows[0]:,} rows and the teacher {rows[1]:,}"
    else:
        return
    lacks_some = bool(differing) and not ours.keys() & differing
    raise ModelError(
        f"distill.teacher ({names[1]}) does not have the vocabulary of the student ({names[0]}): {cause}. "
        f"Choose a teacher with the same tokenizer{', or add its tokens with model.add_tokens' * lacks_some}."
    )


def warn_past_context(teacher: MetaModel, longest: int) -> None:
    if longest > (context := context_length(teacher.config)):
        warn(
            f"An example can have {longest:,} tokens, which is past the teacher's context of {context:,}, so its "
            f"targets there may be poor. To avoid that, {without_longer(context)}."
        )


def load_teacher(job: PlannedJob, weights: BaseWeights, earlier: Manifest | None) -> str:
    """Gives the job's teacher its weights. Returns its experts' backend, which a resumed run keeps."""
    plan = job.plan.teacher
    assert plan is not None
    settings, recipe = plan.settings, changed(plan.problem.recipe, {"model.quantize": plan.settings.quantize})
    model = build(weights, recipe, job.world, settings.sharding, settings.streaming, may_compile=job.compiles)
    shape = model.dtype_in_use(), plan.pass_tokens * settings.sharding.expert_degree
    with torch.no_grad():
        kept = earlier.chosen.get("teacher_experts") if earlier else None
        experts = kept or on_rank_zero(lambda: model.paths(*shape)).get("experts", "")
        return model.keep_paths(*shape, experts=experts).get("experts", "")
