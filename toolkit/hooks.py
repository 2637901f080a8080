"""Puts a pipeline into Inductor's custom-pass hooks, after the passes that are there already."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import fx

from fxpasses.analysis.graph.nodes import Stage
from fxpasses.passes import Pass, Remark
from fxpasses.passes.inductor.patches import set_hook
from fxpasses.passes.infra.base import PartitionPass
from fxpasses.passes.infra.torch_internals import HOOKS_BY_STAGE, CustomGraphPass
from fxpasses.passes.infra.torch_support import missing_hook

from .pipeline import Passes, Pipeline, as_pipeline
from .torch_compile import InferenceAwarePass, inductor_config

HOOKS: dict[Stage, str] = {stage: hooks[-1] for stage, hooks in HOOKS_BY_STAGE.items()}


@dataclass(eq=False)
class _Hook(CustomGraphPass):
    earlier: Any
    pipeline: Pipeline
    stage: Stage
    is_removed: bool = False

    def __call__(self, graph: fx.Graph, is_inference: bool = False) -> None:
        for each in self._earlier_passes():
            each(graph, is_inference) if isinstance(each, InferenceAwarePass) else each(graph)  # type: ignore[call-arg]
        if not self.is_removed:
            self.pipeline(graph, self.stage)

    def uuid(self) -> Any:
        parts = tuple(each.uuid() if isinstance(each, CustomGraphPass) else None for each in self)
        return ("fxpasses", *parts) if all(parts) else None

    def __iter__(self) -> Iterator[Any]:
        yield from self._earlier_passes()
        if not self.is_removed:
            yield self.pipeline

    def _earlier_passes(self) -> list[Any]:
        if isinstance(self.earlier, (list, tuple)):
            return list(self.earlier)
        return [self.earlier] if self.earlier else []


class _PostGradHook(_Hook, InferenceAwarePass):  # type: ignore[misc]
    pass


def passes_at(pipeline: Pipeline, stage: Stage) -> list[Pass]:
    # The joint graph is the post-grad graphs before their split: one of the two stages is enough.
    return [p for p in pipeline if stage in p.stages and (stage != "joint" or "post_grad" not in p.stages)]


def hook_settings(pipeline: Pipeline, options: Mapping[str, Any]) -> dict[str, Any]:
    """The Inductor settings that run the pipeline after the passes in `options` or in Inductor's config."""
    settings = {}
    for stage, name in HOOKS.items():
        if not missing_hook() and (passes := passes_at(pipeline, stage)):
            kind = _PostGradHook if stage == "post_grad" else _Hook
            settings[name] = kind(options.get(name, getattr(inductor_config, name)), Pipeline(passes), stage)
    return settings | partitioner_setting(pipeline, options)


def partitioner_setting(
    pipeline: Pipeline, options: Mapping[str, Any], note: Callable[[list[Remark]], None] | None = None
) -> dict[str, Any]:
    passes = [each for each in pipeline if isinstance(each, PartitionPass) and each.is_wanted]
    if missing_hook() or not passes:
        return {}
    from fxpasses.passes.inductor.partitioning import SETTING, Partitioner

    return {SETTING: Partitioner(options.get(SETTING, getattr(inductor_config, SETTING)), passes, note)}


class Registration:
    """The handle that `register` returns. Call `remove()`, or use it as a context manager."""

    def __init__(self, hooks: dict[str, _Hook]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        for name, hook in self._hooks.items():
            # A hook that a later one has wrapped stays inside it, idle, until that one goes too.
            hook.is_removed = True
            while isinstance(top := getattr(inductor_config, name), type(hook)) and top.is_removed:
                set_hook(name, top.earlier, for_all_threads=isinstance(top.earlier, type(hook)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(pipeline: Passes | None = None) -> Registration:
    """Makes plain `torch.compile` run a pipeline, in every thread, until the registration is removed.

    Args:
        pipeline: A pipeline, a pass or a list of passes. By default, `default_pipeline()`.
    """
    hooks = hook_settings(as_pipeline(pipeline), {})
    for name, hook in hooks.items():
        set_hook(name, hook, for_all_threads=True)
    return Registration(hooks)
