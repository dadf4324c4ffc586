"""Compiles and recomputes a finished model's blocks, by wrapping their methods."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moezoo.errors import UsageError, suggest
from moezoo.kernels.attention import Flex
from moezoo.kernels.compile import Compiler, output_unwanted
from moezoo.kernels.scan import EAGER, Kernels
from moezoo.nn.attention import FLEX, Attention, AttentionInputs
from moezoo.nn.batch import Context, Sublayer
from moezoo.nn.compressed import CompressedAttention
from moezoo.nn.decoder import Block
from moezoo.nn.experts import run_experts
from moezoo.nn.linear import Mlp
from moezoo.nn.moe import Moe, MoeInputs, Routing
from moezoo.nn.recurrent import Recurrent, is_traceable
from moezoo.nn.sparse import SparseAttention
from moezoo.spec import Recompute

Gathering = SparseAttention | CompressedAttention


class BoundMethod:
    """Stands in for a module's method. It holds the module weakly, so that deleting a model frees it at once."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self._module = function, weakref.ref(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self._module(), *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundMethod, (self.function, self._module())


def compile_blocks(blocks: Iterable[Block], compiler: Compiler | None = None, context: Context | None = None) -> None:
    """Compiles each branch whole, or where its shapes depend on the data, the parts around that.

    A graph serves all the layers of one kind, and any number of tokens. `context` tells which attention will run.
    """
    compiler = compiler or Compiler()
    for block in blocks:
        whole = {}
        for index, layer in enumerate(block.sublayers.values()):
            _compile_methods(compiler, block.mixer_at(index), "forward", "write")
            if _is_traceable(layer, context):
                whole[index] = compiler.for_training(Block.branch, type(layer))
            else:
                _compile_parts(compiler, *block.branch_modules(index))
        branch = partial(_compiled_branch, whole)
        is_selective = isinstance(_branch_of(block), _RecomputedBranch)
        vars(block)["branch"] = BoundMethod(_RecomputedBranch(branch) if is_selective else branch, block)


def _branch_of(block: Block) -> Callable[..., Any]:
    return vars(block)["branch"].function if "branch" in vars(block) else Block.branch


def _is_traceable(layer: Sublayer, context: Context | None) -> bool:
    if isinstance(layer, Attention) and not isinstance(layer, Gathering):
        return context is not None and layer.paths(context)["attention"] == FLEX
    if isinstance(layer, Recurrent):
        return context is not None and is_traceable(context)
    return isinstance(layer, Mlp) or (isinstance(layer, Moe) and not layer.waits_for_sizes)


def _compiled_branch(whole: dict[int, Callable[..., Any]], block: Block, x_TD: Tensor, inputs: Any, index: int) -> Any:
    uses_sdpa = isinstance(inputs, AttentionInputs) and not isinstance(inputs.attend, Flex)  # as a few tokens do
    return (Block.branch if uses_sdpa else whole.get(index, Block.branch))(block, x_TD, inputs, index)


def _compile_methods(compiler: Compiler, module: nn.Module | None, *names: str) -> None:
    if module is not None:
        for name in names:
            vars(module)[name] = BoundMethod(compiler.for_training(getattr(type(module), name)), module)


def _compile_parts(compiler: Compiler, norm: nn.Module | None, layer: Sublayer, norm_after: nn.Module | None) -> None:
    compile_methods = partial(_compile_methods, compiler)
    compile_methods(norm, "forward")
    compile_methods(norm_after, "forward")
    compile_methods(layer, *layer.PARTS)
    if isinstance(layer, Gathering):
        layer.compiled = compiler.once
    elif isinstance(layer, Recurrent):  # joined to `split_heads`, the convolution would be repeated in backward
        compile_methods(layer, "project", "split_heads", "join_heads", "output")
        compile_methods(layer.conv1d, "forward")
        layer.kernels = Kernels(*map(compiler.once, EAGER))
    elif isinstance(layer, Moe):
        compile_methods(layer.router, "forward")
        compile_methods(layer if layer.shared else None, "shared_output")
        layer.run_experts = compiler.for_training(run_experts)


def set_recompute(blocks: Iterable[Block], recompute: str) -> None:
    """Has backward compute each block's MLP or MoE again, or the whole block, in place of keeping its activations."""
    if recompute not in (choices := ("auto", *get_args(Recompute))):
        raise UsageError(f"recompute cannot be {recompute!r}. {suggest(str(recompute), choices)}")
    for block in blocks:
        methods, branch = vars(block), _branch_of(block)
        methods.pop("forward", None)
        if isinstance(branch, _RecomputedBranch):
            methods["branch"] = BoundMethod(branch := branch.branch, block)
        if recompute == "full":
            methods["forward"] = BoundMethod(_recomputed_block, block)
        elif recompute == "selective":
            methods["branch"] = BoundMethod(_RecomputedBranch(branch), block)


def is_recomputed(layer: Sublayer) -> bool:
    """Tells whether selective recomputation takes a sublayer. The answer passes through a user's wrappers."""
    return layer.GROUP == "mlp"


class _RecomputedBranch:
    def __init__(self, branch: Callable[..., Any]) -> None:
        self.branch = branch

    def __call__(self, block: Block, x_TD: Tensor, inputs: Any, index: int) -> tuple[Tensor, Routing | None]:
        if not is_recomputed(block.branch_modules(index)[1]):
            return self.branch(block, x_TD, inputs, index)
        given, skips_output = [inputs], may_skip_output(block, index)
        x_TD, routing = _checkpoint(lambda x: self.branch(block, x, given[0], index), x_TD, skips_output)
        _replay(given, [routing] if routing else [])
        return x_TD, routing


def _recomputed_block(
    block: Block, x_TD: Tensor, inputs: Sequence[Any] | None = None, *rest: Any
) -> tuple[Tensor, list[Routing]]:
    given = list(inputs or block.prepare(Context.of_one_document(x_TD)))
    x_TD, routings = _checkpoint(lambda x: Block.forward(block, x, given, *rest), x_TD, may_skip_output(block))
    _replay(given, routings)
    return x_TD, routings


def _checkpoint(function: Callable[[Tensor], Any], x_TD: Tensor, skips_output: bool) -> Any:
    if not torch.is_grad_enabled():
        return function(x_TD)
    if torch.compiler.is_compiling():  # by the user. The compiler keeps the choice of experts, and drops what is unused
        return checkpoint(function, x_TD, use_reentrant=False, context_fn=_keeping_choices)
    again = output_unwanted if skips_output else nullcontext
    return checkpoint(function, x_TD, use_reentrant=False, context_fn=lambda: (nullcontext(), again()))


_keeping_choices = partial(create_selective_checkpoint_contexts, [torch.ops.aten.topk.default])


def _replay(given: list[Any], routings: Sequence[Routing]) -> None:
    """Changes the inputs that recomputation will read to name the first pass's experts, as a tie could break anew."""
    if not torch.compiler.is_compiling():
        replay(given, [each.experts_TK for each in routings], [each.dispatcher for each in routings])


def replay(inputs: list[Any], choices: Sequence[Tensor], dispatchers: Sequence[Any]) -> None:
    """Gives the inputs of each MoE among a block's the experts and the dispatcher of an earlier pass."""
    moes = [index for index, each in enumerate(inputs) if isinstance(each, MoeInputs)]
    for index, experts_TK, dispatcher in zip(moes, choices, dispatchers, strict=True):
        inputs[index] = inputs[index]._replace(replay_TK=experts_TK, dispatcher=dispatcher)


def may_skip_output(block: Block, index: int | None = None) -> bool:
    """Whether no gradient of a branch, or else of the block, reads an MoE's output, so recomputation may skip it."""
    if index is None and any(isinstance(each, Moe) for each in list(block.sublayers.values())[:-1]):
        return False  # a later sublayer would
    _, moe, norm_after = block.branch_modules(-1 if index is None else index)
    if not isinstance(moe, Moe) or norm_after or moe.after_experts or any(block.stream_names):
        return False
    return not (moe._forward_hooks or (moe.experts._forward_hooks and not moe.waits_for_sizes))
