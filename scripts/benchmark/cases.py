"""What is measured: each case's model, method and targets."""

import tomllib
from dataclasses import dataclass, field, replace
from typing import Any

from moezoo.hf.source import edited_config, text_settings
from moezoo.recipe_file import bundled

_BY_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "hybrid_override_pattern", "indexer_types")


def first_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    lists = {key: value[:layers] for key, value in text_settings(config).items() if key in _BY_LAYER and value}
    return edited_config(config, num_hidden_layers=layers, **lists)


@dataclass(frozen=True)
class Case:
    title: str
    entry: str  # its file in models/
    lora: bool = True
    layers: int | None = None  # with random weights; None is the published model with its real ones
    tokens: int = 2048  # in a micro-batch
    micro_batches: int = 1  # in a step
    prefix: int = 0  # tokens that every example starts with. Each micro-batch is then one example
    own_tokens: int | None = None  # the limit on moezoo's micro-batches, if it is not the peer's
    shares: bool = False  # as by default, moezoo computes shared prefixes once
    narrow_state: bool = False  # trained weights and Adam's state in the compute dtype
    quantize: str = "none"
    changes: dict[str, Any] = field(default_factory=dict)  # to the config
    cuts: tuple[str, ...] = ()  # what was given up to fit in memory
    speed_target: float | None = None
    memory_target: float | None = None
    peer_rows: tuple[str, ...] = ("packed",)  # the ways in which the peer can batch documents correctly
    has_twin: bool = True
    races_unsloth: bool = False
    # More sides of moezoo in the same race, each with the fields that it changes.
    others: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def warm_up_steps(self) -> int:
        """Enough for the heap to stop growing, which takes the peer a few micro-batches."""
        return 2 if self.micro_batches < 4 else 1

    @property
    def published(self) -> dict[str, Any]:
        return tomllib.loads((bundled("models") / f"{self.entry}.toml").read_text())

    @property
    def config(self) -> dict[str, Any]:
        """At the published width. The vocabulary shrinks with the layers, so that the head keeps its true share."""
        config = text_settings(self.published["figures"] | dict.fromkeys(self.published.get("unset", ())))
        config.pop("quantization_config", None)
        if self.layers:
            vocab = config["vocab_size"] * self.layers // config["num_hidden_layers"]
            config = first_layers(config, self.layers) | {"vocab_size": vocab + -vocab % 64}
        return config | self.changes

    @property
    def experts_key(self) -> str | None:
        return next(
            (key for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in self.config), None
        )

    @property
    def rows_an_expert(self) -> float:
        return self.tokens * self.config["num_experts_per_tok"] / self.config[self.experts_key or ""]

    def halved(self) -> "Case":
        """For a machine on which the peer does not fit. Random weights lose experts, and real ones tokens."""
        key = self.experts_key
        if self.layers and key and (experts := self.config[key] // 2) >= self.config["num_experts_per_tok"]:
            return replace(self, changes=self.changes | {key: experts}, cuts=(*self.cuts, f"{experts} experts"))
        if self.tokens <= 128:
            raise MemoryError(f"{self.title} does not fit in this machine's memory")
        smaller = replace(self, tokens=self.tokens // 2, cuts=(*self.cuts, f"micro-batches of {self.tokens // 2}"))
        return replace(smaller, micro_batches=2 * self.micro_batches) if self.own_tokens else smaller

    def other(self, name: str) -> "Case":
        return replace(self, **self.others[name])

    def dense_twin(self) -> "Case":
        """Each MoE layer becomes one dense MLP of the same active width."""
        config = self.config
        top_k, layers = config["num_experts_per_tok"], config["num_hidden_layers"]
        if config["model_type"] == "granitemoe":
            changes = {"model_type": "llama", "intermediate_size": top_k * config["intermediate_size"]}
        elif config["model_type"] == "qwen2_moe":
            width = top_k * config["moe_intermediate_size"] + config["shared_expert_intermediate_size"]
            changes = {"mlp_only_layers": list(range(layers)), "intermediate_size": width}
        else:
            # All dense layers share one width, so it is the mean over the layers.
            dense, active = config["first_k_dense_replace"], top_k + config["n_shared_experts"]
            total = dense * config["intermediate_size"] + (layers - dense) * active * config["moe_intermediate_size"]
            changes = {"first_k_dense_replace": layers, "intermediate_size": round(total / layers / 64) * 64}
        return replace(self, layers=layers, changes=config | changes)


GRANITE, QWEN, DEEPSEEK = "granite-3.1-1b-a400m", "qwen2-57b-a14b", "deepseek-v2-lite"

CASES = {
    "granite": Case(
        "Granite 1B-A400M, LoRA",
        GRANITE,
        tokens=1024,
        micro_batches=2,
        own_tokens=2048,
        races_unsloth=True,
        speed_target=2.1,
        memory_target=0.4,
        others={"int8": {"quantize": "int8", "speed_target": 3.0}},
    ),
    "granite-prompt": Case(
        "Granite 1B-A400M, LoRA, a long system prompt",
        GRANITE,
        tokens=1024,
        micro_batches=5,
        prefix=768,
        has_twin=False,
        # What sharing saves grows with the step, so that side takes one of the usual size.
        others={"sharing": {"shares": True, "own_tokens": 2048, "micro_batches": 16, "speed_target": 5.0}},
        memory_target=0.4,
    ),
    "qwen": Case("Qwen2-57B-A14B, 1 layer, LoRA", QWEN, layers=1, speed_target=1.6, memory_target=0.4),
    "deepseek": Case("DeepSeek-V2-Lite, 3 layers, LoRA", DEEPSEEK, layers=3, speed_target=2.0, memory_target=0.4),
    "qwen3.5": Case(
        "Qwen3.5-35B-A3B, 4 layers, LoRA",
        "qwen3.5-35b-a3b",
        layers=4,
        speed_target=2.0,
        memory_target=0.4,
        peer_rows=("halves", "padded", "alone"),
        has_twin=False,
    ),
    "gpt-oss": Case(
        "gpt-oss-20b, 2 layers, LoRA",
        "gpt-oss-20b",
        layers=2,
        speed_target=1.5,
        memory_target=0.4,
        peer_rows=("halves", "packed", "alone"),
        has_twin=False,
    ),
    "deepseek-full": Case(
        "DeepSeek-V2-Lite, 2 layers, full", DEEPSEEK, False, 2, narrow_state=True, speed_target=1.2, memory_target=0.9
    ),
    "smollm": Case("SmolLM2-135M, full", "smollm2-135m", lora=False, speed_target=1.2, memory_target=0.7),
}
