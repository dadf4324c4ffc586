"""Each key of a config changes our logits as it changes those of transformers, or is refused.

The keys are not listed here. They are the fields of transformers' config class and of ours, their other spellings, the
rotary settings, and whatever else transformers asks a config for while it builds and runs the model.
"""

import copy
import dataclasses
import json
from collections import defaultdict

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from moezoo.errors import ModelError
from moezoo.families import FAMILIES, read_config
from moezoo.families.config import RopeScaling
from moezoo.hf.layout import pieces
from moezoo.nn.decoder import Decoder
from tests import tiny
from tests.parity.test_models import FLAGS, LLAMA3, YARN

IDS = tiny.token_ids(1, 13)
NOISE = torch.randn(2**18, generator=torch.Generator().manual_seed(0)) * 0.2
WORDS = {"act": ["gelu"], "topk_method": ["group_limited_greedy"], "embedding_type": ["rope"]}
WORDS |= {"rope_type": list(ROPE_INIT_FUNCTIONS), "bidirectional": ["all", "vision"]}
ROPE_KEYS = {*RopeParameters.__annotations__, *RopeScaling.model_fields}
# The others hold one of these as their text_config, or are one under another name.
TEXT_MODELS = [
    name for name in tiny.FAMILIES | tiny.VARIANTS if name not in (*tiny.TOWERS, "kimi_k2", "qwen4_exp_text")
]
# Where transformers passes over a key that the model's own code reads, we follow the authors.
AUTHORS = {"moe_layer_freq", ("deepseek_v2", "norm_topk_prob")}


def parsed(config):
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    return kind(**kind._decode_special_floats(copy.deepcopy(config)))


def theirs(config):
    """Returns the weights, and the logits in training mode, so that any dropout shows."""
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(parsed(config), experts_implementation="eager")
    model.tie_weights()
    for number, (name, tensor) in enumerate((weights := model.state_dict()).items()):
        if tensor.is_floating_point():
            tensor.copy_(NOISE[number : number + tensor.numel()].view_as(tensor) + ("norm" in name or "scal" in name))
    return weights, model.float().train()(IDS, use_cache=False, return_dict=True).logits


def ours(config, weights):
    """Returns the logits, or None if loading would refuse the weights for their names or shapes."""
    family = read_config(config, "")
    model = Decoder(family.spec())
    tables, parameters = (pieces(model, layout) for layout in family.LAYOUTS), model.state_dict()
    is_tied = family.tie_word_embeddings and weights["lm_head.weight"].equal(next(iter(weights.values())))
    shapes = {key: tensor.shape for key, tensor in weights.items() if not (is_tied and key == "lm_head.weight")}
    if not (table := next((each for each in tables if {piece.key: piece.shape for piece in each} == shapes), None)):
        return None
    for piece in table:
        place = parameters[piece.parameter][piece.index]
        place.copy_(piece.codec.decode(weights[piece.key])[piece.start : piece.start + len(place)])
    return model(IDS).logits


def attempt(function, config, errors=Exception):
    try:
        return function(config)
    except errors:
        return None


def spec_of(config):
    return attempt(lambda config: read_config(config, "").spec(), config, ModelError)


def keys_of(config, monkeypatch, without=frozenset()):
    """Returns the path of each key, with the value that transformers has for it."""
    kind, asked = transformers.CONFIG_MAPPING[config["model_type"]], set()
    with monkeypatch.context() as patch:
        get = kind.__getattribute__
        patch.setattr(kind, "__getattribute__", lambda self, key: asked.add(key) or get(self, key))
        theirs(config)
    names = {key for key in asked if not (key.startswith("_") or hasattr(kind, key))} | set(kind.attribute_map)
    names |= {field.name for field in dataclasses.fields(kind)} | set(FAMILIES[kind.model_type].model_fields)
    names -= without - {*FAMILIES[kind.model_type].model_fields, *kind.__annotations__}
    values = parsed(config).to_dict() | config
    keys = {(name,): values.get(kind.attribute_map.get(name, name)) for name in names}
    rope = config.get("rope_parameters") or {}
    for path, settings in (
        {(key,): each for key, each in rope.items() if isinstance(each, dict)} or {(): rope}
    ).items():
        keys |= {("rope_parameters", *path, name): settings.get(name) for name in ROPE_KEYS}
    return dict(sorted(keys.items()))


def other_values(key, value):
    words = [word for part, some in WORDS.items() if part in key and "factor" not in key for word in some]
    if isinstance(value, bool):
        return [not value, None]
    if isinstance(value, int):
        return [value + 2, value // 2, value * 2, None]
    if isinstance(value, float):
        return [value / 4 if value > 0.001 else 0.3, None]
    if isinstance(value, list):
        return [value[::-1], [1], [0.5, 0.9], None]
    return words or [2, False, True, 0.5, [1]]


def changed(config, path, *value):
    """Returns a config with the key at this path set to a value, or with none, left out."""
    key, *rest = path
    if rest:
        return config | {key: changed(config.get(key) or {}, rest, *value)}
    return config | {key: value[0]} if value else {name: each for name, each in config.items() if name != key}


def is_close(one, other):
    return (one - other).abs().max() <= 1e-4 * other.abs().max()


def faults_in(config, keys, *, thorough):
    """Yields each change that we take, and after which transformers gives other logits than we do."""
    name, spec, (weights, plain) = config["model_type"], spec_of(config), theirs(config)
    tiny.assert_close(ours(config, weights), plain)
    rounds = defaultdict(list)  # of the changes that we pass over, each with at most one for a key
    for path, value in keys.items():
        if path[-1] in AUTHORS or (name, path[-1]) in AUTHORS:
            continue
        if path == ("seed",):  # of a new model's hashes, which a checkpoint stores
            continue
        for number, other in enumerate(other_values(path[-1], value)):
            if not (new_spec := spec_of(new := changed(config, path, other))):
                continue
            if new_spec == spec:
                rounds[number] += [(path, other)] if (thorough or number < 2) and attempt(parsed, new) else []
            elif result := attempt(theirs, new):
                if (logits := ours(new, result[0])) is not None and not is_close(logits, result[1]):
                    yield path, other
                if not thorough:
                    break
    for changes in filter(None, rounds.values()):
        yield from those_that_matter(config, changes, plain)


def those_that_matter(config, changes, plain):
    """Tries many changes at once, as few if any of them matter."""
    new = config
    for change in changes:
        new = changed(new, *change)
    if (result := attempt(theirs, new)) and is_close(result[1], plain):
        return
    if len(changes) > 1:
        for half in (changes[::2], changes[1::2]):
            yield from those_that_matter(config, half, plain)
    elif result and ours(new, result[0]) is not None:
        yield changes[0]


def config_for(checkpoint, name, flags):
    return json.loads((checkpoint(name, **flags) / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "flags", "thorough"),
    [
        *((name, {}, False) for name in TEXT_MODELS),
        *(pytest.param(name, {}, True, marks=pytest.mark.full) for name in TEXT_MODELS),
        *(pytest.param(*each, False, marks=pytest.mark.full) for each in FLAGS if each[0] in TEXT_MODELS),
    ],
    ids=str,
)
@torch.no_grad()
def test_each_key_is_read_or_refused(checkpoint, monkeypatch, name, flags, thorough):
    config = config_for(checkpoint, name, flags)
    common = () if thorough or name == "llama" else keys_of(config_for(checkpoint, "llama", {}), monkeypatch)
    keys = keys_of(config, monkeypatch, without={path[0] for path in common})
    assert not (faults := list(faults_in(config, keys, thorough=thorough))), str(faults)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("rope", [YARN, LLAMA3], ids=["yarn", "llama3"])
@torch.no_grad()
def test_each_key_of_a_rotary_scaling_is_read_or_refused(checkpoint, monkeypatch, name, rope):
    config = config_for(checkpoint, name, {}) | {"rope_parameters": rope}
    keys = {
        path: value for path, value in keys_of(config, monkeypatch).items() if {*path} & ROPE_KEYS or "pos" in path[0]
    }
    assert not (faults := list(faults_in(config, keys, thorough=True))), str(faults)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_an_absent_key_has_the_default_of_transformers_or_is_refused(checkpoint, name):
    config, faults = config_for(checkpoint, name, {}), []
    for path in (*zip(config), *(("rope_parameters", key) for key in config.get("rope_parameters") or ())):
        if (spec := spec_of(new := changed(config, path))) and (filled := attempt(parsed, new)):
            faults += [path] * (spec_of(json.loads(filled.to_json_string(use_diff=False))) != spec)
    assert faults == []
