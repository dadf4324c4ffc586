"""Reads from a model's config how its weights are quantized, and refuses by name a variant that is not read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from moezoo.errors import ModelError
from moezoo.hf.hub import CONFIG, Repository
from moezoo.hf.source import TEXT, text_settings
from moezoo.quant import SCHEMES
from moezoo.quant.scheme import Scheme, Settings, UnsupportedError, require

CONFIG_KEY = "quantization_config"
CONFIG_KEYS = (CONFIG_KEY, "expert_dtype")
MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = (MODELOPT_FILE, "quantize_config.json", "quant_config.json")  # which engines also look for
_SPARING_KEYS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")

Patterns = tuple[str, ...]  # of modules: names or parts of them, globs, and regular expressions after "re:"


@dataclass(frozen=True)
class Quantization:
    rules: tuple[tuple[Scheme, Patterns], ...]  # the first that matches is meant
    spared: Patterns

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for scheme, _ in self.rules]

    def expected(self, module: str) -> Scheme | None:
        """Returns the scheme that the config gives a projection. The files have the last word."""
        schemes = (scheme for scheme, targets in self.rules if _matches(module, targets))
        return None if _matches(module, self.spared) else next(schemes, None)


def read_quantization(repository: Repository) -> Quantization | None:
    config = repository.json(CONFIG)
    given = config.get(CONFIG_KEY) or text_settings(config).get(CONFIG_KEY) or {}
    method = given.get("quant_method") if isinstance(given, dict) else None
    try:
        if method in (None, "modelopt") and "quant_algo" not in given and repository.has(MODELOPT_FILE):
            beside = repository.json(MODELOPT_FILE)
            given = {**given, **beside.get("quantization", beside)}
        if not given:
            return None
        method = method or ("modelopt" if "quant_algo" in given else "no quant_method")
        settings = {"expert_dtype": text_settings(config).get("expert_dtype", config.get("expert_dtype")), **given}
        found = Quantization(tuple(_rules(method, settings)), tuple(_spared(settings)))
        for pattern in (*found.spared, *(each for _, targets in found.rules for each in targets)):
            _matches("", (pattern,))  # so that one which is not valid is reported here
        return found
    except UnsupportedError as error:
        fault = f" with {error}" if str(error) else ""
    except (TypeError, AttributeError, re.error) as error:
        fault = f", and is not valid: {error}"
    raise ModelError(
        f"{repository.name} is quantized in a way that is not read: its {CONFIG_KEY} names {method}{fault}. Use the "
        "model in bfloat16, block FP8, MXFP4, NVFP4, or 4-bit compressed-tensors, GPTQ or AWQ. To save memory with "
        "bfloat16 weights, set model.quantize."
    )


def _rules(method: str, settings: Settings) -> Iterator[tuple[Scheme, Patterns]]:
    if method != "compressed-tensors":
        if method not in SCHEMES:
            raise UnsupportedError
        yield from ((scheme, scheme.PACKS) for scheme in SCHEMES[method].from_config(settings))
        return
    require(settings, sparsity_config=[None, {}], transform_config=[None, {}])
    for group in (settings.get("config_groups") or {"": {}}).values():
        weights = {"format": group.get("format") or settings.get("format"), **(group.get("weights") or {})}
        require(weights, format=[name for name in SCHEMES if name.endswith("pack-quantized")])
        require(weights, actorder=[None, False, "weight", "static"])  # the others need a weight_g_idx
        targets = tuple("*" if each == "Linear" else each for each in group.get("targets") or ["*"])
        yield from ((scheme, targets) for scheme in SCHEMES[weights["format"]].from_config(weights))


def _spared(settings: Settings) -> Iterator[str]:
    for key in _SPARING_KEYS:
        yield from map(str, settings[key]) if isinstance(settings.get(key), list) else ()
    yield from (f"re:{each[2:]}" for each in settings.get("dynamic") or () if each.startswith("-:"))  # GPTQ's
    yield from ["compressor", "weights_proj"] * bool(settings["expert_dtype"])  # which DeepSeek-V4 does not list


def _matches(module: str, patterns: Patterns) -> bool:
    def matches(pattern: str) -> object:
        if pattern.startswith("re:"):
            return re.match(pattern[3:], module)
        return fnmatchcase(f".{module}.", f"*.{pattern}.*") if "*" in pattern else f".{pattern}." in f".{module}."

    return any(map(matches, patterns))


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the same model with its weights widened."""
    kept = ((key, each) for key, each in config.items() if key not in CONFIG_KEYS)
    return {key: unquantized(each) if isinstance(each, dict) else each for key, each in kept}


def quantized_as(config: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config with the quantization of a base's, at the level where that has it."""
    inner = base.get(TEXT) or {}
    restored = {**config, **{key: base[key] for key in CONFIG_KEYS if key in base}}
    return restored | {TEXT: quantized_as(config[TEXT], inner)} if TEXT in config else restored
