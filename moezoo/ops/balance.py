"""Balance losses.  L MoE layers, T real tokens, N documents, E experts, K experts per token."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.spec import BalanceSpec


class Balance(NamedTuple):
    """Sums over a batch, from which its share of a larger batch's balance loss follows."""

    counts_LE: Tensor  # times each expert was chosen
    scores_LE: Tensor  # summed probabilities
    by_document: Tensor  # the per-document loss, summed over layers and documents

    def loss(self, spec: BalanceSpec, load_LE: Tensor, tokens: int, documents: int) -> Tensor:
        """Returns this batch's share of a step's balance loss. `load` is how often a token chooses each expert."""
        if spec.scope == "document":
            return self.by_document / max(documents, 1)
        experts = load_LE.shape[-1]
        mean_LE = self.scores_LE / max(tokens, 1)
        if spec.scope == "model":
            return experts * (load_LE.mean(dim=0) * mean_LE.mean(dim=0)).sum()
        return experts * (load_LE / load_LE.sum(dim=-1, keepdim=True).clamp(min=1) * mean_LE).sum()


def measure(
    spec: BalanceSpec,
    scores_LTE: Tensor,
    experts_LTK: Tensor,
    documents: int,
    first_T: Tensor,
    copies_T: Tensor | None = None,
) -> Balance:
    """Each token belongs to the document `first`, or if it is shared, to `copies` documents from that one on."""
    layers, _, experts = scores_LTE.shape

    def counted(document_T: Tensor) -> Tensor:
        cells = (document_T[:, None] * experts + experts_LTK).flatten(1)
        counts = cells.new_zeros(layers, (documents + 1) * experts).scatter_add_(1, cells, torch.ones_like(cells))
        return counts.view(layers, -1, experts)[:, :documents]

    counts_LNE = counted(first_T)
    if copies_T is not None:
        counts_LNE = (counts_LNE - counted(first_T + copies_T)).cumsum(dim=1)
    by_document = scores_LTE.new_zeros(())
    if spec.scope == "document":
        top_k = experts_LTK.shape[-1]
        lengths_LN1 = counts_LNE.sum(dim=-1, keepdim=True) / top_k
        factors_LNE = counts_LNE * (experts / top_k) / lengths_LN1**2
        if copies_T is None:
            factors_LTE = factors_LNE[:, first_T]
        else:
            before_LNE = F.pad(factors_LNE.cumsum(dim=1), (0, 0, 1, 0))
            factors_LTE = before_LNE[:, first_T + copies_T] - before_LNE[:, first_T]
        by_document = (scores_LTE * factors_LTE).sum()
    summed_LE = (scores_LTE if copies_T is None else scores_LTE * copies_T[:, None]).sum(dim=1)
    return Balance(counts_LNE.sum(dim=1), summed_LE, by_document)
