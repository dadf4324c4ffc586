"""Warns before a run of data that would give a misleading result.  V vocab, D hidden size."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.console import warn
from moezoo.data.encoder import Encoder
from moezoo.loading.base_weights import BaseWeights
from moezoo.nn.parts import embedding_names, patches

_FAINT = 0.1  # of the median norm of a row
_ALIKE = 0.999  # the cosine of two rows. For SmolLM2's end of turn, tuning took it from 1.000 to 0.991


def warn_of_overlap(trained_N: NDArray[np.int64], held_out_N: NDArray[np.int64]) -> None:
    """Warns if the hashes of any held-out examples are among those of the training examples."""
    if shared := int(np.isin(held_out_N, trained_N).sum()):
        warn(
            f"{shared:,} of {len(held_out_N):,} evaluation examples also occur in the training data, "
            "so the evaluation loss will look better than it is."
        )


def warn_of_untrained_end(encoder: Encoder, weights: BaseWeights) -> None:
    model, token = weights.blueprint.model, encoder.chat.end_of_turn
    if token is None or token >= encoder.vocab_size or model.head_VD.requires_grad:
        return
    is_trained = any(token in patch.ids for name, patch in patches(model).items() if name in embedding_names(model))
    if not is_trained and any(_looks_untrained(weights.read(name), token) for name in embedding_names(model)):
        warn(
            f"The end-of-turn token {encoder.tokenizer.decode([token])!r} looks untrained in this model, and this run "
            "leaves its row frozen, so the result may never stop. Train it by naming it in model.add_special_tokens, "
            "start from the instruct model, or use a template that ends with EOS, such as --set data.template=alpaca."
        )


def _looks_untrained(matrix_VD: Tensor, token: int) -> bool:
    """A token that was never an input decays towards zero. All that were never a target drift the same way."""
    row_D = matrix_VD[token].float()
    norms_V, products_V = (
        torch.cat([measure(part.float()) for part in matrix_VD.split(4096)])
        for measure in (lambda rows: rows.norm(dim=1), lambda rows: rows @ row_D)
    )
    twins = int((products_V > _ALIKE * norms_V * norms_V[token]).sum()) - 1
    return bool(norms_V[token] < _FAINT * norms_V.median()) or twins >= 2
