"""Shards a decoder with FSDP2, a block at a time."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World


def shard(model: Decoder, world: World) -> None:
    if world.size == 1:
        return
    mesh = init_device_mesh(world.device.type, (world.size,))
    # Trained base weights travel in the compute dtype. Frozen ones travel as stored, so a float32 router stays whole.
    gathered = model.compute_dtype if model.head_VD.requires_grad else None
    policy = MixedPrecisionPolicy(param_dtype=gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
        # Each rank's loss is already divided by the whole step's labels, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    register_fsdp_forward_method(model, "loss_sums")
