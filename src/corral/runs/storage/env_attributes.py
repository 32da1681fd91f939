"""Stores the values that `set_attr` gave the training envs in a checkpoint, and sets them again on a resume."""

from pathlib import Path
from typing import Any

from corral.core.credentials import holds_credential
from corral.core.spaces import Array
from corral.envs.engine.attributes import Attributes, read_attributes, restore_attributes, save_attributes
from corral.envs.engine.envs import Envs
from corral.runs.storage import trust
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.plain_values import texts_in
from corral.runs.storage.stored_config import same_recipe


def _texts(attributes: Attributes) -> list[str]:
    """Text that reaches an env could name a file, an address or a program."""
    return sorted(
        {f"{name}={text}" for name, values in attributes.items() for text in texts_in([*(values or {}).values()])}
    )


def _for_digest(texts: list[str]) -> dict[str, Any]:
    return {"env_kwargs": {"set_attr": texts}}


def attributes_to_store(envs: Envs) -> dict[str, Array]:
    state = save_attributes(envs.engine, lambda name, value: not holds_credential({name: value}))
    if texts := _texts(read_attributes(state)):
        trust.remember(_for_digest(texts), always=True)
    return state


def set_stored_attributes(envs: Envs, checkpoint: Checkpoint, recipe: dict[str, Any], origin: Path | None) -> None:
    """Set them again, unless this resume names another env, or another value in `env_kwargs`.

    Args:
        envs: The resumed run's, before their first reset.
        checkpoint: Where they are stored.
        recipe: The resumed run's env and its arguments, as data.
        origin: The run folder, or None if the user trusts it.
    """
    before = checkpoint.header.get("env", recipe)
    if not checkpoint.groups.get("attributes") or not same_recipe(before, recipe, ["env"]):
        return
    attributes = read_attributes(checkpoint.groups["attributes"])
    if origin and (texts := _texts(attributes)) and not trust.made_here(_for_digest(texts)):
        trust.check_no_text(texts, origin)
    arguments = before.get("env_kwargs") or {}, recipe["env_kwargs"]
    kept = {name: values for name, values in attributes.items() if same_recipe(*arguments, [name])}
    restore_attributes(envs.engine, kept, checkpoint.header["n_envs"])
