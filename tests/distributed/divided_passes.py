"""Run on each rank: for each checkpoint among the arguments, a pass that teams divide = the undivided one."""

import random
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist

import moezoo
from moezoo.distributed.context import divide_tokens, team_of
from moezoo.distributed.world import joined
from moezoo.nn.batch import Batch
from moezoo.plan.context import allowed_degrees, mixer_of


def documents(lengths, shared, size):
    draw, rows = random.Random(0), [[]]
    for length, common in zip(lengths, shared, strict=True):
        rows.append(rows[-1][:common] + [draw.randrange(200) for _ in range(length - common)])
    ids = torch.tensor([token for row in rows for token in row])
    return Batch.pack(ids, ids.where(ids % 4 > 0, -100), lengths, size, shared)


ROWS = {
    "packed": documents([9, 150, 1, 20], [0] * 4, 181),
    # Branches leave the trunk on both sides of a part's edge, and one starts a part.
    "tree": documents([40, 37, 45, 24, 9, 30, 31], [0, 33, 23, 22, 2, 0, 30], 0),
    "padding": documents([5, 6], [0, 3], 32),
}


def results(model, batch):
    def losses(hidden):
        each = model.label_losses(batch, hidden, 0.7)
        return model.summed_loss(batch, hidden) / len(each), each

    (mean, each), sums = model.apply_loss(batch, losses)
    loss = mean + (each * each.flip(0)).mean().sqrt()  # in which a label's gradient depends on those of other parts
    if sums is not None:
        loss = loss + sums.loss(model.spec.balance, sums.counts_LE / batch.tokens, batch.tokens, len(batch.lengths))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return loss, each, [*(sums or ())], torch.cat([gradient.flatten() for gradient in gradients])


with joined("cpu") as world:
    for number, folder in enumerate(sys.argv[1:]):
        whole, divided = (moezoo.from_pretrained(folder, recompute=each).train() for each in ("none", "full"))
        mixers = [mixer_of(layer, 4) for layer in whole.sublayers.values()]
        divide_tokens(divided, allowed_degrees(moezoo.Recipe(), mixers, world.size)[-1])
        for index, (name, batch) in enumerate(ROWS.items()):
            at_once = (number + index) % 2  # as on a GPU
            with patch("moezoo.kernels.scan.takes_all_at_once", return_value=at_once):
                actual = results(divided, batch)
            dist.all_reduce(actual[-1], group=team_of(divided).group)
            told = f"{folder}, {name}: {{}}".format
            torch.testing.assert_close(actual, results(whole, batch), rtol=1e-4, atol=1e-4, msg=told)
