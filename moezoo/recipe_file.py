"""Finds, reads and writes the TOML of recipes, and suggests a key in place of an unknown one."""

import json
import re
import reprlib
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from moezoo.errors import UsageError, suggest

_MAX_BYTES, _MAX_DEPTH = 2**22, 32
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{_MAX_DEPTH}}}""", re.MULTILINE
)
SHORT = reprlib.Repr()
SHORT.maxstring = SHORT.maxother = 200


def bundled(folder: str) -> Path:
    """Returns a folder of data, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent
    return package / f"_{folder}" if (package / f"_{folder}").is_dir() else package.parent / folder


def presets() -> dict[str, Path]:
    """Returns the bundled recipes by name, the general ones first."""
    paths = {path.stem: path for path in sorted(bundled("recipes").glob("*.toml"))}
    return {name: paths[name] for name in ("full", "lora", "esft", "dpo", "grpo", "distill")} | paths


def read_tables(source: str) -> dict[str, Any]:
    """Reads a file, or else the bundled recipe of that name."""
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in (named := presets()):
            raise UsageError(f"{source} is neither a file nor a bundled recipe. {suggest(source, named)}")
        path = named[source]
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise UsageError(f"{source} has over 4 MiB, too much for a recipe. If it is data, give it as --data.")
        text = content.decode(json.detect_encoding(content))
        return parse_toml(text)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from error
    except ValueError as error:
        # The line is shown with escapes, as the cause may be a character that cannot be seen.
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = " The line is " + SHORT.repr(text.split("\n")[int(at[1]) - 1]) + "." if at else ""
        raise UsageError(f"{source} is not valid TOML in UTF-8: {error}.{line}") from error


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. Raises ValueError if it is not valid, or deep enough to exhaust the stack or the memory."""
    with suppress(RecursionError):
        if not _LONG_KEY.search(text) and _depth(tables := tomllib.loads(text)) <= _MAX_DEPTH:
            return tables
    raise ValueError(f"it is nested over {_MAX_DEPTH} deep")


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(value, dict | list) else 0


def as_toml(value: Any) -> str:
    if isinstance(value, BaseModel):
        return as_toml(value.model_dump(exclude_defaults=True))
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else as_toml(key) for key in value)
        pairs = ", ".join(f"{key} = {as_toml(item)}" for key, item in zip(keys, value.values(), strict=True))
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    # JSON spells the other types as TOML does, except that TOML forbids a raw DEL.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).replace("\x7f", r"\u007f")


_BATCH = "train.batch_examples, which counts a whole step's examples over all ranks"
# What other trainers call a setting. Their spelling is often nearest to a key that means something else.
_ELSEWHERE = {
    "model.name": "model model_name model_name_or_path base_model",
    "model.revision": "model_revision revision_of_model",
    "model.dtype": "bf16 fp16 torch_dtype",
    "model.quantize": "load_in_4bit quantization quantization_bit",
    "data.train": "dataset datasets train_file",
    "data.eval": "eval_file eval_dataset test_datasets val valid validation test",
    "data.eval_fraction": "val_size val_set_size test_size",
    "data.template": "chat_template",
    "data.template_options": "chat_template_kwargs",
    "data.max_length": "max_len max_seq_len max_seq_length seq_len sequence_len cutoff_len max_tokens",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules target_parameters lora_target lora_target_modules",
    "lora.layers": "layers_to_transform",
    "lora.rank_stabilized": "use_rslora",
    "lora.also_train": "modules_to_save lora_modules_to_save additional_target",
    "dpo.beta": "pref_beta rl_beta dpo_beta",
    "dpo.sft_weight": "pref_ftx",
    "grpo.reward": "reward_funcs rewards",
    "grpo.group": "num_generations group_size",
    "grpo.max_new_tokens": "max_completion_length",
    "grpo.environment": "environment_factory",
    "grpo.max_turns": "max_tool_calling_iterations",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "distill.on_policy": "lmbda",
    "optimizer.lr": "learning_rate",
    "optimizer.schedule": "lr_scheduler lr_scheduler_type",
    "optimizer.warmup, which is a fraction of the steps": "warmup_steps warmup_ratio",
    "optimizer.clip": "max_grad_norm grad_clip",
    "train.epochs": "num_epochs num_train_epochs max_epochs",
    "train.steps": "max_steps num_steps iters",
    _BATCH: "batch_size global_batch_size train_batch_size per_device_train_batch_size gradient_accumulation_steps",
    "train.micro_batch_tokens, which counts tokens": "micro_batch_size",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "train.balance_weight": "router_aux_loss_coef moe_aux_loss_coef",
    "train.eval_every": "eval_steps eval_interval",
    "train.eval_at_start": "eval_on_start",
    "output.dir": "output_dir out_dir",
    "output.save_every": "save_steps save_interval",
    "output.keep": "save_total_limit",
    "output.trackers": "report_to",
}
_SYNONYMS = {name: key for key, names in _ELSEWHERE.items() for name in names.split()}
_VAGUE = ("name", "dir", "dtype", "precision", "alpha", "dropout")  # in another table, they mean something else


def advice(unknown: str, keys: Sequence[str]) -> str:
    """Names the key that was probably meant. Where that is in doubt, it lists the table's keys."""
    table, _, name = unknown.lower().replace("-", "_").rpartition(".")
    tables = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    table = next(iter(get_close_matches(table, tables, n=1, cutoff=0.7)), "")
    own = {key.partition(".")[2]: key for key in keys if key.startswith(f"{table}.")}
    other = {key.partition(".")[2]: key for key in reversed(keys) if not table or key.partition(".")[2] not in _VAGUE}
    known = _SYNONYMS | other | own
    if name in known:
        return f"Did you mean {known[name]}?"
    if near := get_close_matches(name, own, n=1, cutoff=0.75) or get_close_matches(name, known, n=1, cutoff=0.88):
        return f"Did you mean {known[near[0]]}?"
    return f"[{table}] has: {', '.join(own)}." if table else f"The tables are: {', '.join(tables)}."
