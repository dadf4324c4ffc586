"""Balance losses.  L MoE layers, T real tokens, N documents, E experts, K experts per token."""

from typing import NamedTuple

import torch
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


def measure(spec: BalanceSpec, scores_LTE: Tensor, experts_LTK: Tensor, positions_T: Tensor, documents: int) -> Balance:
    layers, _, experts = scores_LTE.shape
    document_T = (positions_T == 0).cumsum(dim=0) - 1
    cells = (document_T[:, None] * experts + experts_LTK).flatten(1)
    counts_LNE = cells.new_zeros(layers, documents * experts).scatter_add_(1, cells, torch.ones_like(cells))
    counts_LNE = counts_LNE.view(layers, documents, experts)
    by_document = scores_LTE.new_zeros(())
    if spec.scope == "document":
        top_k = experts_LTK.shape[-1]
        lengths_LN1 = counts_LNE.sum(dim=-1, keepdim=True) / top_k
        by_document = (scores_LTE * (counts_LNE * (experts / top_k) / lengths_LN1**2)[:, document_T]).sum()
    return Balance(counts_LNE.sum(dim=1), scores_LTE.sum(dim=1), by_document)
