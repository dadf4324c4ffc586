"""A caller's side of the forward pass: padded tensors in and out, under the names of `transformers`.

B rows, L their length, T real tokens, D hidden size, V vocab, E experts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moezoo.errors import UsageError
from moezoo.nn.batch import Batch

# Arguments of `transformers` that are taken only with a value that asks for nothing.
NEUTRAL = {"use_cache": False, "past_key_values": None, "output_attentions": False, "return_dict": True}


@dataclass
class Output:
    logits: Tensor | None  # [B, L, V], zero at padding; None when labels are given
    loss: Tensor | None  # mean cross-entropy; None without labels
    label_tokens: Tensor | None
    aux_loss: Tensor  # the balance loss, unweighted
    token_losses: Tensor | None = None  # [B, L]; this and the rest only if asked for, and zero at padding
    hidden_states: tuple[Tensor, ...] | None = None  # [B, L, D]: each layer's input, then the normed output
    router_logits: tuple[Tensor, ...] | None = None  # [B * L, E] for each MoE layer

    def __getitem__(self, index: int | slice | str) -> Any:
        """Takes a field's name, or indexes the loss or else the logits, as `transformers.Trainer` does."""
        first = self.logits if self.loss is None else self.loss
        return vars(self)[index] if isinstance(index, str) else (first,)[index]


torch.export.register_dataclass(Output)  # so that FSDP finds the tensors to hang its backward hooks on


def unpad(
    vocab_size: int,
    input_ids: Tensor | None,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    document_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> tuple[Batch, Tensor]:
    """Checks a caller's [B, L] tensors and drops their padding. Also returns the mask of the tokens that were kept."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise UsageError("input_ids must be an integer tensor of shape [batch, tokens].")
    if isinstance(position_ids, Tensor) and position_ids.shape[:-1] == (1,):
        position_ids = position_ids.expand(len(input_ids), -1)
    given = {"attention_mask": attention_mask, "labels": labels}
    for name, tensor in (given | {"document_ids": document_ids, "position_ids": position_ids}).items():
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.shape == input_ids.shape):
            raise UsageError(f"{name} must be a tensor with the shape of the input, {list(input_ids.shape)}.")
    real_BL = torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    run_BL = torch.zeros(input_ids.shape, dtype=torch.long)
    if document_ids is not None:
        run_BL[:, 1:] = (document_ids[:, 1:] != document_ids[:, :-1]).cumsum(dim=1)
    elif position_ids is not None:
        run_BL[:, 1:] = ((position_ids.cpu() == 0) & real_BL)[:, 1:].cumsum(dim=1)
    run_BL += torch.arange(len(run_BL))[:, None] * run_BL.shape[1]
    lengths = run_BL[real_BL].unique_consecutive(return_counts=True)[1].tolist()
    batch = Batch.pack(input_ids.cpu()[real_BL], None if labels is None else labels.cpu()[real_BL], lengths)
    for name, ids in (("input_ids", batch.input_ids_T), ("labels", batch.targets_N)):
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise UsageError(
                f"{name} holds token id {int(outside[0])}, outside the model's vocabulary of {vocab_size}. "
                "Use this model's own tokenizer."
            )
    if position_ids is not None:
        _check_positions(position_ids.cpu(), real_BL, batch.positions_T[: batch.tokens])
    return batch, real_BL


def _check_positions(given_BL: Tensor, real_BL: Tensor, positions_T: Tensor) -> None:
    """Positions may count a row's left padding, as rotary embeddings see only the distances between tokens."""
    padding_B1 = (real_BL.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
    if not any((each[real_BL] == positions_T).all() for each in (given_BL, given_BL - padding_B1)):
        raise UsageError(
            "position_ids must start at 0 in each document, and rise by 1 with each real token. Other positions are "
            "not implemented. Leave them out to have those."
        )


def without_packing_hints(arguments: Mapping[str, Any], position_ids: Tensor | None) -> Mapping[str, Any]:
    """Checks and drops what a padding-free collator adds for other kernels, which repeats what `position_ids` say."""
    if position_ids is None or not arguments:
        return arguments
    rest = {name: value for name, value in arguments.items() if name not in ("max_length_q", "max_length_k")}
    starts = (position_ids.cpu().flatten() == 0).nonzero().flatten().tolist()
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"):
        if (hint := rest.pop(name, None)) is not None:
            values, counts = torch.as_tensor(hint).unique_consecutive(return_counts=True)
            if (counts.cumsum(dim=0) - counts if name == "seq_idx" else values[:-1]).tolist() != starts:
                raise UsageError(f"{name} and position_ids put the documents at different places. Leave {name} out.")
    return rest


def stand_in_ids(input_ids: Tensor | None, inputs_embeds: Tensor, hidden_size: int, *, reads_ids: bool) -> Tensor:
    """Checks `inputs_embeds`, and returns the ids to go with them, which are zeros unless a layer reads them."""
    is_float = isinstance(inputs_embeds, Tensor) and inputs_embeds.is_floating_point()
    if not (is_float and inputs_embeds.shape[2:] == (hidden_size,)):
        raise UsageError(f"inputs_embeds must be a floating-point tensor of shape [batch, tokens, {hidden_size}].")
    if not reads_ids:
        if input_ids is not None:
            raise UsageError("Give input_ids or inputs_embeds, not both.")
        return torch.zeros(inputs_embeds.shape[:2], dtype=torch.long)
    if not (isinstance(input_ids, Tensor) and input_ids.shape == inputs_embeds.shape[:2]):
        raise UsageError(
            "This model's layers look up n-grams or experts by token, so inputs_embeds alone are not enough. Give "
            f"input_ids of shape {list(inputs_embeds.shape[:2])} too."
        )
    return input_ids


class Padding:
    """Moves values between a caller's [B, L, ...] and the rows of the real tokens."""

    def __init__(self, real_BL: Tensor, device: torch.device) -> None:
        self._shape = real_BL.shape
        self._places_T = None if real_BL.all() else real_BL.flatten().nonzero().flatten().to(device)

    def drop(self, x_BL: Tensor) -> Tensor:
        return x_BL.flatten(0, 1) if self._places_T is None else x_BL.flatten(0, 1).index_select(0, self._places_T)

    def restore(self, x_T: Tensor) -> Tensor:
        if self._places_T is None:
            return x_T[: self._shape.numel()].unflatten(0, self._shape)
        zeros = x_T.new_zeros(self._shape.numel(), *x_T.shape[1:])
        return zeros.index_copy(0, self._places_T, x_T[: len(self._places_T)]).unflatten(0, self._shape)
