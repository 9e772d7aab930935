"""Refusing to export a model that the other tool cannot express."""

from nmt_jax.config.model import SideConfig
from nmt_jax.errors import UserError
from nmt_jax.store.model_directory import StoredModel


def require(condition: bool, tool: str, need: str) -> None:
    if not condition:
        raise UserError(f"{tool} cannot express this model: it needs {need}.")


def norm_place(side: SideConfig) -> str | None:
    after = tuple(step for step in side.after_block if step != "dropout")
    places = {(True, ("add",)): "pre", (False, ("add", "norm")): "post"}
    return places.get((side.before_block.count("norm") == 1, after))


def check_standard_transformer(model: StoredModel, tool: str) -> None:
    encoder, decoder = model.config.encoder, model.config.decoder
    require(model.config.is_transformer, tool, "a Transformer encoder and decoder")
    require(encoder.width == decoder.width, tool, "one width for encoder and decoder")
    placed = None not in (norm_place(encoder), norm_place(decoder))
    require(placed, tool, "model.norm=pre or model.norm=post")
    reversed_ = any(tokenizer.right_to_left for tokenizer in model.tokenizers)
    require(not reversed_, tool, "text read and written left to right")
