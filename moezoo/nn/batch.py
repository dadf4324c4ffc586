"""The decoder's input: documents end to end in one row.  B rows, L their length, T tokens, N labels."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.errors import UsageError
from moezoo.spec import IGNORE


@dataclass(frozen=True)
class Batch:
    """A micro-batch. It is built on the host, so that the device is never asked for a length or a count."""

    input_ids_T: Tensor
    positions_T: Tensor
    predictors_N: Tensor  # the tokens whose successor has a label
    targets_N: Tensor
    lengths: tuple[int, ...]  # of the documents; any tokens after them are filler

    @classmethod
    def pack(cls, input_ids_T: Tensor, labels_T: Tensor | None, lengths: list[int], size: int = 1) -> Self:
        """Documents of these lengths, with filler up to `size` tokens."""
        filler = max(0, size - len(input_ids_T))
        positions_T = torch.cat([torch.arange(length) for length in (*lengths, filler)])
        if labels_T is None:
            labels_T = torch.full_like(input_ids_T, IGNORE)
        labelled_N = ((labels_T != IGNORE) & (positions_T[: len(labels_T)] > 0)).nonzero().flatten()
        input_ids_T = F.pad(input_ids_T.long(), (0, filler))
        return cls(input_ids_T, positions_T, labelled_N - 1, labels_T[labelled_N].long(), tuple(lengths))

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def spans(self) -> tuple[int, ...]:
        """The lengths, with the filler as a last document."""
        filler = len(self.input_ids_T) - self.tokens
        return (*self.lengths, filler) if filler else self.lengths

    def to(self, device: torch.device) -> Self:
        tensors = {name: x.to(device, non_blocking=True) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, lengths=self.lengths, **tensors)


def unpad(
    vocab_size: int,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    document_ids: Tensor | None = None,
) -> tuple[Batch, Tensor]:
    """Checks a caller's [B, L] tensors and drops their padding. Also returns the mask of the tokens that were kept."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise UsageError("input_ids must be an integer tensor of shape [batch, tokens].")
    for name, tensor in (("attention_mask", attention_mask), ("labels", labels), ("document_ids", document_ids)):
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.shape == input_ids.shape):
            raise UsageError(f"{name} must be a tensor with the shape of input_ids, {list(input_ids.shape)}.")
    real_BL = torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    run_BL = torch.zeros(input_ids.shape, dtype=torch.long)
    if document_ids is not None:
        run_BL[:, 1:] = (document_ids[:, 1:] != document_ids[:, :-1]).cumsum(dim=1)
    run_BL += torch.arange(len(run_BL))[:, None] * run_BL.shape[1]
    lengths = run_BL[real_BL].unique_consecutive(return_counts=True)[1].tolist()
    batch = Batch.pack(input_ids.cpu()[real_BL], None if labels is None else labels.cpu()[real_BL], lengths)
    for name, ids in (("input_ids", batch.input_ids_T), ("labels", batch.targets_N)):
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise UsageError(
                f"{name} holds token id {int(outside[0])}, outside the model's vocabulary of {vocab_size}. "
                "Use this model's own tokenizer."
            )
    return batch, real_BL
