"""Fine-tuning methods. Each says which parameters train, and how a result is written from them."""

from collections.abc import Collection

import torch

from moezoo.hf.source import Source
from moezoo.load.meta_model import MetaModel, Vocabulary
from moezoo.methods.esft import Esft
from moezoo.methods.lora import Lora
from moezoo.methods.method import Full, Method
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import add_patches, embedding_names, patches
from moezoo.recipe import ModelSettings, Recipe
from moezoo.tokenizer.tokenizer import add_tokens

METHODS: dict[str, type[Method]] = {"lora": Lora, "esft": Esft}  # by the recipe's table. With none, it is `Full`


def method_for(recipe: Recipe) -> Method:
    return next((method for table, method in METHODS.items() if getattr(recipe, table)), Full)(recipe)


def trainable_meta_model(
    source: Source, device: torch.device, vocabulary: Vocabulary, recipe: Recipe
) -> tuple[MetaModel, Recipe]:
    """Returns a meta model in which only what the recipe trains requires gradients, and the recipe as it applies."""
    meta_model, method = MetaModel(source, device, vocabulary), method_for(recipe)
    method.check(source)
    recipe = method.apply(meta_model.model)
    train_tokens(meta_model.model, vocabulary.named.values())
    return meta_model, recipe


def extended_vocabulary(source: Source, settings: ModelSettings) -> Vocabulary:
    if not (settings.add_tokens or settings.add_special_tokens):
        return Vocabulary()
    files, ids, new = add_tokens(source.files, source.base.name, settings)
    return Vocabulary(files=files, named=ids, new=new, size=max(ids.values()) + 1)


def train_tokens(model: Decoder, ids: Collection[int]) -> None:
    """Makes the rows of these tokens train, beside any that already do."""
    if ids and not model.trains_all:
        earlier = {name: patch.ids for name, patch in patches(model).items()}
        add_patches(model, {name: sorted({*earlier.get(name, ()), *ids}) for name in embedding_names(model)})
