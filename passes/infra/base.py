"""The contract that every pass keeps."""

import hashlib
import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from fxpasses.analysis.dialect import Checked, Op, view_of
from fxpasses.analysis.graph.nodes import STAGES, Stage, is_on_gpu
from fxpasses.analysis.graph.source_lines import source_line

from .fingerprint import class_fingerprint
from .remarks import Remark, publish
from .rollback import Checkpoint
from .stages import Program, check_stages, graph_and_stage
from .switches import config, kebab_case, pass_names
from .torch_internals import HOOKS_BY_STAGE, CustomGraphPass, SkipFrame, is_compiling_a_package, run_observed


class PassFailedWarning(RuntimeWarning):
    """A pass raised or failed its verification, and was rolled back."""


class WrongStageWarning(RuntimeWarning):
    """A pass was given a graph, or put in a hook, of a stage at which it does not run."""


@dataclass(frozen=True)
class Pass(CustomGraphPass):
    """The base class of a graph rewrite. A subclass is a frozen dataclass whose fields are its options.

    It sets `stages` to those at which it runs, and defines `rewrite`. Call a pass on a `Graph`, a
    `GraphModule` or an `ExportedProgram`: it changes that in place, and returns its remarks.
    """

    stages: ClassVar[tuple[Stage, ...]] = STAGES

    def __init_subclass__(cls) -> None:
        if not (isinstance(cls.stages, property) or hasattr(cls, "rewrite_both")):
            check_stages(cls.stages, f"{cls.__name__}.stages")
        if not cls.__name__.startswith("_") and "name" not in vars(cls):
            pass_names.add(kebab_case(cls.__name__))

    @property
    def name(self) -> str:
        """The name by which the pass is switched off, logged and bisected."""
        return kebab_case(type(self).__name__)

    @abstractmethod
    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterable[Remark]:
        """Changes `graph`, which is at `stage`, in place, and yields a remark for each decision."""

    def __call__(  # type: ignore[override]
        self, graph: Program, stage: Stage | None = None
    ) -> list[Remark]:
        with graph_and_stage(graph, stage, self) as (bare, stage):
            return self.apply(bare, stage)

    def apply(self, graph: fx.Graph, stage: Stage) -> list[Remark]:
        remarks: list[Remark] = []
        if config.is_off(self.name):
            return remarks
        if stage not in self.stages:
            remarks.append(self.declined(graph.output_node(), self._warn_of_stage(stage)))
        elif self.may_change(graph):

            def rewrite() -> None:
                remarks.extend(self._checked([graph], stage, lambda: self.rewrite(graph, stage)))

            run_observed(f"fxpasses.{self.name}", stage, graph, rewrite)
        return self._published(remarks)

    def _warn_of_stage(self, stage: Stage) -> str:
        """Warns that the pass does nothing at this stage, and returns the reason."""
        kinds = " and ".join(self.stages) or "forward and backward"
        reason = f"it runs on {kinds} graphs, and this one is {stage}"
        hooks = "".join(f", or put it in {HOOKS_BY_STAGE[each][-1]}" for each in self.stages[-1:])
        message = (
            f"The fxpasses pass {self.name} does nothing here: {reason}. Use fxpasses.register(){hooks}."
        )
        warnings.warn(message, WrongStageWarning, stacklevel=1)
        return reason

    def may_change(self, graph: fx.Graph) -> bool:
        """Tells quickly whether `graph` may need a rewrite. A no spares it the checks that go with one."""
        return True

    def uuid(self) -> str | None:
        source = class_fingerprint(type(self))
        if source is None:
            return None
        return hashlib.sha256(f"{source} {self!r} {config.is_off(self.name)}".encode()).hexdigest()

    def applied(self, node: fx.Node, message: str) -> Remark:
        """Makes the remark for a rewrite of `node`, which `message` describes."""
        return Remark(self.name, True, message, source_line(node))

    def declined(self, node: fx.Node, message: str, advice: str = "") -> Remark:
        """Makes the remark for leaving `node` alone: `message` says why, and `advice` what to change."""
        return Remark(self.name, False, message, source_line(node), advice)

    def _published(self, remarks: list[Remark]) -> list[Remark]:
        for remark in remarks:
            logging.getLogger(f"fxpasses.{self.name}").info("%s", remark)
        publish(remarks)
        return remarks

    def _checked(
        self, graphs: list[fx.Graph], stage: str, rewrite: Callable[[], Iterable[Remark]]
    ) -> list[Remark]:
        checkpoints = list(map(Checkpoint, graphs))
        try:
            remarks = list(rewrite() or ())
            for checkpoint in checkpoints:
                checkpoint.verify()
            if is_compiling_a_package() and (op := next(filter(None, map(_added_op, checkpoints)), None)):
                for checkpoint in checkpoints:
                    checkpoint.restore()
                reason = f"left out, since an AOTInductor package cannot hold fxpasses::{op.name}"
                return [Remark(self.name, False, reason, source_line(op.node))]
        except SkipFrame:
            raise
        except Exception as error:
            for checkpoint in checkpoints:
                checkpoint.restore()
            if config.strict:
                error.add_note(f"in the fxpasses pass {self.name}, on a {stage} graph")
                raise
            failure = f"failed and was rolled back: {type(error).__name__}: {error}"
            switch = f"FXPASSES_DISABLE={self.name} or fxpasses.config.disable = {{{self.name!r}}}"
            advice = f"Switch it off with {switch}."
            warnings.warn(
                f"The fxpasses pass {self.name} {failure}. {advice}", PassFailedWarning, stacklevel=1
            )
            return [self.declined(graphs[0].output_node(), failure, advice)]
        return remarks


def _added_op(checkpoint: Checkpoint) -> Op | None:
    """One whose kernel is Python code. On a GPU, a check becomes part of a Triton kernel."""
    ops = filter(None, map(view_of, checkpoint.added_nodes()))
    return next((op for op in ops if not (isinstance(op, Checked) and is_on_gpu(op.node))), None)


@dataclass(frozen=True)
class _PartitionPass(Pass):
    """A rewrite of a forward graph and its backward together, right after the partitioner has made them."""

    stages: ClassVar[tuple[Stage, ...]] = ()

    @property
    @abstractmethod
    def is_wanted(self) -> bool:
        """If not, Inductor's partitioner is left alone."""

    @abstractmethod
    def rewrite_both(
        self, forward: fx.Graph, backward: fx.Graph, saved: dict[fx.Node, fx.Node]
    ) -> Iterable[Remark]:
        """`saved` gives, for each tensor that forward saves, backward's input."""

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterable[Remark]:
        raise TypeError(f"{self.name} needs both graphs: put it in a pipeline")

    def apply_to_both(
        self, forward: fx.Graph, backward: fx.Graph, saved: dict[fx.Node, fx.Node]
    ) -> list[Remark]:
        if config.is_off(self.name):
            return []
        graphs = [forward, backward]
        return self._published(
            self._checked(graphs, "partitioned", lambda: self.rewrite_both(forward, backward, saved))
        )


# The underscore keeps its name out of those that the off switch takes.
PartitionPass = _PartitionPass
