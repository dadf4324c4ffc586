"""Finds the marks of a chat template that a base model has never learned, so that their rows can train.

With such a row frozen, a tuned model could never end its turn.  V vocab, D hidden size.
"""

import numpy as np
import torch
from torch import Tensor

from moezoo.data.batching import first_tokens
from moezoo.job.job import PlannedJob
from moezoo.loading.base_weights import BaseWeights
from moezoo.nn.parts import embedding_names, patches

_FAINT = 0.1  # of the median norm of a row
_ALIKE = 0.999  # the cosine of two rows. For SmolLM2's end of turn, tuning took it from 1.000 to 0.991
_SEARCHED_TOKENS = 2**22  # of the data


def untrained_tokens(job: PlannedJob, weights: BaseWeights) -> list[int]:
    """Returns the end of turn and the other added tokens that the data teaches, if they are frozen and untrained."""
    model, encoder = job.model, job.encoder
    if not job.data.report.has_chats or model.head_VD.requires_grad:
        return []
    labels = np.concatenate([labels for _, labels in first_tokens(job.examples.documents, 0, _SEARCHED_TOKENS)])
    added = encoder.tokenizer._backend.get_added_tokens_decoder().keys()
    tokens = (added & set(np.unique(labels).tolist())) | {encoder.chat.end_of_turn}
    trained = {token for name, patch in patches(model).items() if name in embedding_names(model) for token in patch.ids}
    frozen = [token for token in tokens - trained if token is not None and token < encoder.vocab_size]
    matrices = map(weights.read, embedding_names(model) if frozen else ())
    return sorted({token for matrix_VD in matrices for token in frozen if _looks_untrained(matrix_VD, token)})


def _looks_untrained(matrix_VD: Tensor, token: int) -> bool:
    """A token that was never an input decays towards zero. All that were never a target drift the same way."""
    row_D = matrix_VD[token].float()
    norms_V, products_V = (
        torch.cat([measure(part.float()) for part in matrix_VD.split(4096)])
        for measure in (lambda rows: rows.norm(dim=1), lambda rows: rows @ row_D)
    )
    twins = int((products_V > _ALIKE * norms_V * norms_V[token]).sum()) - 1
    return bool(norms_V[token] < _FAINT * norms_V.median()) or twins >= 2
