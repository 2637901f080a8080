"""Makes a plain model of one that accelerate or diffusers has placed, so that `offload` can place it."""

from typing import Any

import torch
from torch import nn

from .adapters import accelerate, diffusers, transformers
from .checkpoints import Park
from .parts import models_in, together


def take_over(given: Any, park: Park) -> None:
    """The values come first, so that after an error the model still runs under its hooks."""
    whole = together(models_in(given, "offload").items())
    forwards = {module: vars(module).get("forward") for module in whole.modules()}
    was_on_meta = {module for module in forwards if any(each.is_meta for each in module.parameters(False))}
    with torch.no_grad():
        accelerate.bring_back_weights(whole, park)
        diffusers.bring_back_weights(whole)
    accelerate.remove_placement(whole)
    diffusers.remove_group_offloading(whole)
    diffusers.follow_layerwise_casting(whole)
    for module, before in forwards.items():
        if vars(module).get("forward") is not before:
            _use_the_forward_of_its_class(module)
        if was_on_meta and transformers.is_model(module):
            transformers.tie_again(module, was_on_meta)
    _tell_pipelines(given)


def _use_the_forward_of_its_class(module: nn.Module) -> None:
    """Both libraries leave the bound method on the module, which is then a cycle of references."""
    if getattr(module.forward, "__func__", None) is type(module).forward:
        del module.forward


def _tell_pipelines(given: Any) -> None:
    for each in given if isinstance(given, (list, tuple)) else ():
        _tell_pipelines(each)
    diffusers.forget_placement_of_a_pipeline(given)
