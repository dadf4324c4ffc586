"""Expert-specialised fine-tuning (Wang et al. 2024): lets the data choose which experts train."""

import gc

from moezoo.data.batching import first_tokens
from moezoo.inference.routing import fewest_reaching, measure
from moezoo.job.job import Job
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import build
from moezoo.methods import extend_vocabulary, tune_experts
from moezoo.ranks import leaders_first, on_first_rank

PROBE_TOKENS = 131_072


def choose_experts(job: Job) -> None:
    """The base is loaded for this alone, and let go: FSDP cannot take the second stacks once it has run."""
    assert job.recipe.esft is not None
    base = Blueprint(job.blueprint.source, job.world.device)
    extend_vocabulary(base, job.recipe)
    base.model.requires_grad_(False)
    base.model.may_compile = job.model.may_compile
    leaders_first(base.fetch)
    probe = first_tokens(job.examples, job.recipe.train.seed, PROBE_TOKENS)
    usage = measure(build(base, job.recipe, job.world, job.sharding), probe, job.world, job.micro_batch_tokens)
    chosen = dict(fewest_reaching(usage, job.recipe.esft.gate_mass))
    tune_experts(job.model, on_first_rank(lambda: chosen))
    del base
    gc.collect()
