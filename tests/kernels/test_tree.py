"""A tree of tokens holds the documents that it was made from."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from moezoo.kernels.tree import ROOT
from moezoo.nn.batch import Batch

# Two tokens and three labels, so that forks, copies, prefixes and differing labels are all common.
DOCUMENTS = st.lists(st.lists(st.tuples(st.integers(1, 2), st.sampled_from([-100, 1, 2])), min_size=1), min_size=1)


def common_start(one, other):
    return sum(one[:size] == other[:size] for size in range(1, 1 + min(len(one), len(other))))


@given(DOCUMENTS, st.integers(1, 40))
def test_each_document_is_a_path_with_its_own_labels(documents, size):
    rows = [[token for token, _ in document] for document in documents]
    shared = [common_start(*pair) for pair in zip([[], *rows], rows, strict=False)]
    ids, labels = torch.tensor([pair for document in documents for pair in document]).T
    plain, batch = (Batch.pack(ids, labels, list(map(len, rows)), size, each) for each in ((), shared))
    assert len(batch.input_ids_T) == max(size, len(ids) - sum(shared)) == sum(batch.spans)
    if (sharing := batch.sharing) is None:
        assert not any(shared)
        return

    paths = []
    for places, parent in zip(torch.arange(sum(batch.spans)).split(batch.spans), batch.tree.parents, strict=True):
        paths.append(places if parent == ROOT else torch.cat([paths[parent], places]))
    first, stop = sharing.first_T, sharing.first_T + sharing.copies_T
    own = [((first <= index) & (index < stop)).nonzero().flatten() for index in range(len(rows))]
    for row, places in zip(rows, own, strict=True):
        assert batch.input_ids_T[places].tolist() == row
        assert batch.positions_T[places].tolist() == list(range(len(row)))
        assert places.tolist() == (sharing.ends_T[: places[-1] + 1] > places[-1]).nonzero().flatten().tolist()
        assert any(torch.equal(places, path) for path in paths)
    assert torch.equal(batch.predictors_N[sharing.labels_M], torch.cat(own)[plain.predictors_N])
    assert torch.equal(batch.targets_N[sharing.labels_M], plain.targets_N)
    assert torch.equal(sharing.weights_N, sharing.labels_M.bincount())
