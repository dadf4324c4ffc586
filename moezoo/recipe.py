"""A run's settings, validated once. docs/recipes.md explains each key."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from moezoo.errors import UsageError, counted, suggest
from moezoo.recipe_file import SHORT, advice, as_toml, parse_toml, read_tables
from moezoo.spec import Recompute

MAX_STEPS = 1_000_000
MAX_RANK = 8192
USUAL_LENGTH, USUAL_BATCH = 2048, 16384  # in tokens

Auto = Literal["auto"]
Quantize = Literal["none", "nf4", "nf4-all", "int8", "fp8", "stored"]
Count = Annotated[int, Field(gt=0, lt=2**63)]
Steps = Annotated[int, Field(gt=0, le=MAX_STEPS)]
Rank = Annotated[int, Field(gt=0, le=MAX_RANK)]
Positive = Annotated[float, Field(gt=0, le=1e30)]  # so that float32 holds it
NotNegative = Annotated[float, Field(ge=0, le=1e30)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)]
_AS_TUPLE = BeforeValidator(lambda v: tuple(v) if isinstance(v, list) else (v,) if isinstance(v, str) else v)
_AS_NUMBERS = BeforeValidator(lambda v: tuple(v) if isinstance(v, list) else (v,) if isinstance(v, int | float) else v)
NewTokens = Annotated[int, Field(gt=0, le=2**20)]
Temperature = Annotated[float, Field(ge=1e-4, le=1e4)]  # the loss divides logits by it
Share = bool | Auto
Column = Annotated[str, Field(min_length=1)]
Tokens = Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], _AS_TUPLE]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class DataFile(Table):
    """Holds an entry of `data.train` or `data.eval`: a file, a glob or a hub path."""

    path: Location
    weight: Annotated[float, Field(gt=0, le=MAX_STEPS)] = 1.0  # how often an epoch holds each example
    limit: Count | None = None  # of its first records


def _data_file(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    try:
        return DataFile.model_validate(entry)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(
            f"A table there has a path, and may have a weight and a limit. For {fault['loc'][0]}: {fault['msg']}"
        ) from None


def _entries(value: Any) -> Any:
    listed = [value] if isinstance(value, dict) else value
    return tuple(map(_data_file, listed)) if isinstance(listed, list | tuple) else value


def _entry_kind(entry: Any) -> str:
    return "table" if isinstance(entry, DataFile | dict) else "name"


_Entry = Annotated[Annotated[Location, Tag("name")] | Annotated[DataFile, Tag("table")], Discriminator(_entry_kind)]
Files = Annotated[Location | Annotated[tuple[_Entry, ...], Field(min_length=1)], BeforeValidator(_entries)]


def data_files(names: str | Sequence[str | DataFile] | None) -> list[DataFile]:
    """Returns the entries of `data.train` or `data.eval`, however they were written."""
    entries = [names] if isinstance(names, str) else names or ()
    return [DataFile.model_construct(path=entry) if isinstance(entry, str) else entry for entry in entries]


class ModelSettings(Table):
    name: Location | None = None
    revision: Annotated[str, Field(min_length=1)] | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    quantize: Quantize = "none"
    stream: bool | Auto = "auto"
    add_tokens: Tokens = ()
    add_special_tokens: Tokens = ()


class DataSettings(Table):
    train: Files | None = None
    eval: Files | None = None
    eval_fraction: Fraction = 0.0
    template: Location = "auto"
    template_options: dict[str, Any] = {}
    max_length: Annotated[int, Field(ge=2, lt=2**63)] | Auto = "auto"
    on_long: Literal["stop", "cut", "drop"] = "stop"
    on_error: Literal["stop", "skip"] = "stop"
    encoding: str = "auto"
    prompt_column: Column | None = None
    completion_column: Column | None = None
    system_column: Column | None = None
    messages_column: Column | None = None
    text_column: Column | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"template_options"}))

    @property
    def planned_length(self) -> int:
        """Returns the length of example to plan for while the data is unknown."""
        return USUAL_LENGTH if self.max_length == "auto" else self.max_length

    @field_validator("template_options")
    @classmethod
    def _valid_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := options.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise ValueError(f"Each record gives the template its {min(taken)}. Remove that key")
        try:
            return parse_toml(f"options = {as_toml(options)}")["options"]
        except (TypeError, ValueError, RecursionError):
            raise ValueError("Its values must be strings, finite numbers, booleans, lists or tables") from None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode("utf-8" if name == "auto" else name)
        except LookupError:
            raise ValueError('Give "auto", or an encoding such as utf-8, cp1252 or shift_jis') from None
        return name

    @model_validator(mode="after")
    def _one_held_out_set(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("set data.eval or data.eval_fraction, not both")
        if any(file.weight != 1 for file in data_files(self.eval)):
            raise ValueError("data.eval takes no weight, as each example is evaluated once. Remove it")
        return self


class LoraSettings(Table):
    rank: Rank = 16
    alpha: Positive = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[tuple[str, ...], _AS_TUPLE] = ("attention", "mlp", "experts")
    layers: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(min_length=1), _AS_NUMBERS] | None = None
    expert_rank: Rank | None = None
    rank_stabilized: bool = False
    also_train: Annotated[tuple[Literal["routers", "embeddings"], ...], _AS_TUPLE] = ()


class EsftSettings(Table):
    gate_mass: Annotated[float, Field(gt=0, le=1)] = 0.2


class DpoSettings(Table):
    beta: Positive = 0.1
    sft_weight: NotNegative = 0.0


class GrpoSettings(Table):
    reward: Annotated[tuple[Column, ...], _AS_TUPLE] = ("number",)
    reward_weights: Annotated[tuple[Annotated[float, Field(ge=-1e30, le=1e30)], ...], _AS_NUMBERS] | None = None
    group: Annotated[int, Field(ge=2, le=2**16)] = 8
    max_new_tokens: NewTokens = 256
    temperature: Temperature = 1.0
    beta: NotNegative = 0.0
    tools: Annotated[tuple[Column, ...], _AS_TUPLE] = ()
    environment: Column | None = None
    max_turns: Annotated[int, Field(gt=0, le=2**16)] = 8
    tool_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def user_files(self) -> list[str]:
        """Lists the rewards, the tools and the environment by their names."""
        return [*self.reward, *self.tools, *filter(None, [self.environment])]

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if not (self.reward or self.environment):
            raise ValueError("grpo.reward is empty. Name a reward, or a grpo.environment that has get_reward")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"grpo.reward_weights has {counted(len(self.reward_weights), 'weight')} for "
                f"{counted(len(self.reward), 'reward')}. Give one for each of grpo.reward"
            )
        return self


class DistillSettings(Table):
    teacher: Location | None = None
    beta: Annotated[float, Field(ge=0, le=1)] = 0.0
    temperature: Temperature = 1.0
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    max_new_tokens: NewTokens = 256


class OptimizerSettings(Table):
    lr: NotNegative = 1e-5  # 2e-4 with [lora]
    betas: Annotated[tuple[Fraction, Fraction], _AS_TUPLE] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    decay: Annotated[float, Field(ge=0, le=1)] = 0.1
    min_lr: NotNegative = 0.0
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.03
    clip: Annotated[float, Field(ge=0)] = 1.0
    precision: Literal["float32", "bfloat16"] = "float32"

    @model_validator(mode="after")
    def _decays(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optimizer.min_lr ({self.min_lr:g}) is a rate, not a share, and is above optimizer.lr")
        return self


class TrainSettings(Table):
    epochs: Steps = 1
    steps: Steps | None = None
    batch_tokens: Count | Auto = "auto"
    batch_examples: Count | None = None
    micro_batch_tokens: Count | Auto = "auto"
    tile_tokens: Count | Auto = "auto"
    max_memory_gib: Annotated[float, Field(gt=0, le=2**20)] | Auto = "auto"
    share_prefixes: Share = "auto"
    balance_weight: NotNegative | Auto = "auto"
    compile: bool | Auto = "auto"
    recompute: Literal[Auto, Recompute] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    eval_every: Count | Literal["epoch"] = "epoch"
    eval_at_start: bool = False
    patience: Annotated[int, Field(ge=0)] = 0
    check_memory: bool = True
    check_data: bool = True

    @property
    def has_default_batch(self) -> bool:
        return self.batch_tokens == "auto" and not self.batch_examples

    def planned_tokens(self, longest: int) -> int:
        """Returns the most tokens that a step can have, given those of the longest example."""
        if self.batch_examples:
            return self.batch_examples * longest
        return max(USUAL_BATCH, longest) if self.batch_tokens == "auto" else self.batch_tokens


class ParallelSettings(Table):
    replicas: Count | Auto = "auto"
    expert_degree: Count | Auto = "auto"
    context_degree: Count | Auto = "auto"
    reshard: bool | Auto = "auto"
    offload: bool = False


class OutputSettings(Table):
    dir: Location | None = None
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    save_every: Count | Literal["auto", "epoch"] = "auto"
    keep: Count = 2
    best: bool = False
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], _AS_TUPLE] = ()


class Recipe(Table):
    """Holds every setting of a run. Make one with `Recipe.load`."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    lora: LoraSettings | None = None
    esft: EsftSettings | None = None
    dpo: DpoSettings | None = None
    grpo: GrpoSettings | None = None
    distill: DistillSettings | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
    output: OutputSettings = OutputSettings()

    @model_validator(mode="after")
    def _one_method(self) -> Self:
        if self.lora and self.esft:
            raise ValueError("it has both [lora] and [esft]. Remove one")
        if len(tables := [f"[{name}]" for name in ("dpo", "grpo", "distill") if getattr(self, name)]) > 1:
            raise ValueError(
                f"it has both {tables[0]} and {tables[1]}. Remove one, and run it afterwards on the result"
            )
        return self

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, overrides: Mapping[str, Any] | None = None) -> Self:
        """Reads a TOML file or a bundled recipe. `overrides` maps keys such as "optimizer.lr" to values."""
        tables = read_tables(os.fspath(source))
        for table, keys in tables.items():
            if table not in _TABLES or not isinstance(keys, dict):
                fix = suggest(table, _TABLES) if isinstance(keys, dict) else advice(table, KEYS)
                raise UsageError(f"{source}: {table} is not one of a recipe's tables. {fix}")
            for key in keys:
                _check_key(f"{table}.{key}", f"{source}: ")
        for dotted, value in (overrides or {}).items():
            if dotted.startswith("data.template_options."):
                options = tables.get("data", {}).get("template_options")
                dotted, _, option = dotted.rpartition(".")
                value = (options if isinstance(options, dict) else {}) | {option: value}
            _check_key(dotted, "")
            table, key = dotted.split(".")
            if table in ("lora", "esft") and table not in tables:
                has = next((f"has [{other}]" for other in ("lora", "esft") if other in tables), "is a full fine-tune")
                raise UsageError(f"{dotted} does not apply, as {source} {has}. Use the recipe {table}.")
            tables.setdefault(table, {})[key] = value
        if "lora" in tables:
            tables.setdefault("optimizer", {}).setdefault("lr", 2e-4)
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            raise UsageError(_explain(error)) from None


_TABLES: dict[str, Any] = {
    name: (get_args(field.annotation) or (field.annotation,))[0] for name, field in Recipe.model_fields.items()
}
KEYS = [f"{table}.{key}" for table, settings in _TABLES.items() for key in settings.model_fields]
BATCH_KEYS = ("train.batch_tokens", "train.batch_examples")
ENCODING_KEYS = [key for key in KEYS if key.startswith("data.") and not key.startswith(("data.train", "data.eval"))]


def value_of(recipe: Recipe, dotted: str) -> Any:
    """Returns a setting, or None if the recipe lacks the key's table."""
    table, key = dotted.split(".")
    return getattr(getattr(recipe, table), key, None)


def changed(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Returns a copy with other values for some dotted keys. The values are not validated."""
    for dotted, value in values.items():
        table, key = dotted.split(".")
        recipe = recipe.model_copy(update={table: getattr(recipe, table).model_copy(update={key: value})})
    return recipe


def to_toml(recipe: Recipe, choices: Mapping[str, Any]) -> str:
    """Writes every key. The value that each `auto` resolved to is taken from `choices`, and goes in a comment."""

    def lines() -> Iterator[str]:
        for table, settings in recipe:
            if settings is not None:
                yield f"[{table}]"
                for key, value in settings:
                    comment = (
                        f"  # chose {as_toml(choices[f'{table}.{key}'])}"
                        if value == "auto" and f"{table}.{key}" in choices
                        else ""
                    )
                    yield f"# {key} is not set" if value is None else f"{key} = {as_toml(value)}{comment}"
                yield ""

    return "\n".join(lines())


def _check_key(key: str, place: str) -> None:
    if key not in KEYS:
        raise UsageError(f"{place}{key} is not a recipe key. {advice(key, KEYS)}")


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    if len(first["loc"]) < 2:
        return f"The recipe is not valid: {first['msg'].removeprefix('Value error, ')}."
    faults = [
        fault["msg"].removeprefix("Value error, ") for fault in error.errors() if fault["loc"][:2] == first["loc"][:2]
    ]
    wanted = ", or ".join(dict.fromkeys(fault.removeprefix("Input should be ") for fault in faults))
    wanted = wanted.replace(str(10**30), "1e30")
    lead = "It should be " if faults[0].startswith("Input should be") else ""
    return f"{first['loc'][0]}.{first['loc'][1]} cannot be {SHORT.repr(first['input'])}. {lead}{wanted}."
