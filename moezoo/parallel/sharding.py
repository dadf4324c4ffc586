"""How a run lays its model over the ranks: the `[parallel]` table, checked, and what its `auto`s allow."""

import math
from dataclasses import dataclass

from moezoo.errors import UsageError
from moezoo.recipe import ParallelSettings
from moezoo.spec import ModelSpec


@dataclass(frozen=True)
class Sharding:
    """A run's layout. Consecutive ranks make a replica, and within that, consecutive ranks divide the experts."""

    replicas: int
    shards: int  # the ranks of one replica
    expert_degree: int
    reshard: bool
    offload: bool

    @property
    def uses_fsdp(self) -> bool:
        return self.replicas * self.shards > 1 or self.offload

    @property
    def keeps_experts_whole(self) -> bool:
        """Whether each expert lives on one device alone, so that FSDP has nothing to gather, reduce or upload."""
        return 1 < self.expert_degree == self.replicas * self.shards and not self.offload

    def __str__(self) -> str:
        parts = {
            f"{self.replicas} replicas": self.replicas > 1,
            f"FSDP2 over {self.shards}": True,
            f"experts divided among {self.expert_degree}": self.expert_degree > 1,
            "weights kept gathered": not self.reshard,
            "offloaded to the host": self.offload,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


def shardings(settings: ParallelSettings, spec: ModelSpec, ranks: int, local_size: int) -> list[Sharding]:
    """Lists the allowed layouts, the usual one first. An `auto` splits no node, and keeps experts within one."""
    if settings.replicas != "auto" and ranks % settings.replicas:
        raise _refusal("replicas", settings.replicas, f"it must divide the number of ranks, {ranks}", ranks)
    groups = _divisors(math.gcd(ranks, ranks // local_size)) if settings.replicas == "auto" else [settings.replicas]
    reshards = [settings.reshard] if settings.reshard != "auto" else [True, False] if ranks > 1 else [True]
    widest = {n: math.gcd(ranks // n, *(moe.router.experts for moe in spec.moes)) if spec.moes else 1 for n in groups}
    if (degree := settings.expert_degree) != "auto" and widest[groups[0]] % degree:
        reason = "the model has no routed experts"
        if spec.moes:
            experts, shards = spec.moes[0].router.experts, ranks // groups[0]
            reason = f"it must divide both the {experts} experts and the ranks of a replica, {shards}"
        raise _refusal("expert_degree", degree, reason, widest[groups[0]])
    return [
        Sharding(replicas, ranks // replicas, each, reshard, settings.offload)
        for replicas in groups
        for each in (_divisors(math.gcd(widest[replicas], local_size))[::-1] if degree == "auto" else [degree])
        if widest[replicas] % each == 0
        for reshard in reshards
    ]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _refusal(key: str, value: int, reason: str, multiple: int) -> UsageError:
    working = ", ".join(map(str, _divisors(multiple)))
    return UsageError(f"parallel.{key} cannot be {value}: {reason}. With these ranks, choose from: {working}.")
