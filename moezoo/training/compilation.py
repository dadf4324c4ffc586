"""Compiles a run's model, and goes on eagerly if the compiler fails under `train.compile = "auto"`."""

import torch

from moezoo.console import warn
from moezoo.errors import ResourceError
from moezoo.experts import STRATEGIES
from moezoo.job.job import Job
from moezoo.nn import paths
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.ops import loss
from moezoo.ops.compiled import Compiler, cause_of


def compile_model(job: Job) -> Compiler | None:
    """Has the model's regions compile on their first use.

    A rank whose compiler fails finishes that step eagerly, with the same collectives as the others. They all hear of it
    at the end of the step, and call `stop_compiling`.
    """

    def on_failure(error: Exception) -> None:
        failed = f"torch.compile failed ({cause_of(error)})"
        if job.recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {failed}. Use --set train.compile=false.") from error
        warn(f"{failed}, so the run goes on eagerly. moezoo doctor checks the compiler.", any_rank=True)
        if job.sharding.expert_degree == 1:  # or this rank would repeat all-to-alls that the others do not
            set_recompute(job.model.blocks, job.plan.recompute_when_eager())

    if not job.model.may_compile:
        return None
    context = job.model.context_for(job.model.dtype_in_use(), job.micro_batch_tokens)
    compile_blocks(job.model.blocks, compiler := Compiler(on_failure), context)
    if job.world.device.type == "cuda":  # a CPU's softmax already stays in cache
        job.model.fused_softmax = compiler.for_any_length(loss.fused_softmax, eager=loss.softmax_in_pieces)
        if not job.sharding.uses_fsdp:  # which lays the weights out itself
            fold_lora(job.model)
    return compiler


def fold_lora(model: Decoder) -> None:
    """Has the experts' large GEMMs take two of LoRA's products with them, where the strategy can."""
    adapted, dtype = [moe for moe in model.moes.values() if moe.experts.any_lora], model.dtype_in_use()
    can_fold = adapted and STRATEGIES[model.strategy].is_traced
    if can_fold and paths.experts_work(model.strategy, model.device, dtype, folded=True):
        for moe in adapted:
            moe.experts.make_room(moe.spec.router.top_k, dtype)
            torch.cuda.empty_cache()  # the old stacks are a little too small to hold the next layer's


def stop_compiling(job: Job, compiler: Compiler) -> None:
    compiler.is_off, job.model.may_compile, job.model.fused_softmax = True, False, None
    set_recompute(job.model.blocks, job.plan.recompute_when_eager())
