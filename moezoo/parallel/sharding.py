"""How a run lays its model over the ranks: the `[parallel]` table, checked and with each `auto` chosen."""

import math
from dataclasses import dataclass

from moezoo.errors import UsageError
from moezoo.parallel.world import World
from moezoo.recipe import ParallelSettings
from moezoo.spec import ModelSpec


@dataclass(frozen=True)
class Sharding:
    """Consecutive ranks make a replica, and within that, consecutive ranks divide the experts."""

    replicas: int
    shards: int  # the ranks of one replica
    expert_degree: int
    reshard: bool
    offload: bool

    @property
    def uses_fsdp(self) -> bool:
        return self.replicas * self.shards > 1 or self.offload

    def __str__(self) -> str:
        parts = {
            f"{self.replicas} replicas": self.replicas > 1,
            f"FSDP2 over {self.shards}": True,
            f"experts divided among {self.expert_degree}": self.expert_degree > 1,
            "weights kept gathered": not self.reshard,
            "offloaded to the host": self.offload,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


def choose_sharding(settings: ParallelSettings, spec: ModelSpec, world: World) -> Sharding:
    replicas = 1 if settings.replicas == "auto" else settings.replicas
    if world.size % replicas:
        raise _refusal("replicas", replicas, f"it must divide the number of ranks, {world.size}", world.size)
    shards = world.size // replicas
    widest = math.gcd(shards, *(moe.router.experts for moe in spec.moes)) if spec.moes else 1
    # An all-to-all waits for its slowest link, so by default it stays within a node.
    degree = math.gcd(widest, world.local_size) if settings.expert_degree == "auto" else settings.expert_degree
    if widest % degree:
        reason = "the model has no routed experts"
        if spec.moes:
            reason = (
                f"it must divide both the {spec.moes[0].router.experts} experts and the ranks of a replica, {shards}"
            )
        raise _refusal("expert_degree", degree, reason, widest)
    return Sharding(replicas, shards, degree, settings.reshard is not False, settings.offload)


def _refusal(key: str, value: int, reason: str, multiple: int) -> UsageError:
    working = ", ".join(str(number) for number in range(1, multiple + 1) if multiple % number == 0)
    return UsageError(f"parallel.{key} cannot be {value}: {reason}. With these ranks, choose from: {working}.")
