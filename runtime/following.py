"""Has the GPU's room follow the running part of a pipeline, by carrying out what its `Residency` plans.

The caller holds the pool's lock.
"""

from .pool import Pool
from .residency import Part
from .uploads import UploadWindow
from .weights import Budget, Weight


def start_call(part: Part, budget: Budget, pool: Pool, input_bytes: int | None = None) -> None:
    """Takes from the other parts what this one's activations may need."""
    if (activations := budget.residency.activations) is None or not budget.residency.room:
        return
    window = pool.last_window
    activations.start_call(part, window.retained(budget).nbytes if window else 0, input_bytes)
    if window:
        window.retain_at_most(activations.for_other_parts, budget, but_for=part, even_wanted=True)
        window.retain_at_most(max(activations.for_the_running_part, 0), budget, even_wanted=True)
        activations.note_retained(window.retained(budget).nbytes)


def note_read(weight: Weight, pool: Pool) -> None:
    budget, residency, part = weight.budget, weight.budget.residency, weight.part
    if part is None or not residency.starts_a_pass(part, weight.number):
        return
    budget.is_outdated |= residency.judge_parts() and not (residency.room and budget.is_pinned)
    if residency.room and (budget.is_training or not budget.sees_all_writes):
        budget.stop_following()
    if residency.room and (activations := residency.activations):
        # A compiled call has no hook that would have told of it.
        if activations.part is not part:
            start_call(part, budget, pool)
        residency.plan(activations.for_the_running_part)
        budget.window = residency.window


def admits(weight: Weight, window: UploadWindow) -> bool:
    """Whether the weight's upload is to be retained. If so, others have made room for it."""
    budget, residency = weight.budget, weight.budget.residency
    if weight.number not in residency.wanted or not weight.is_trusted:
        return False
    activations, retained = residency.activations, window.retained(budget)
    assert activations
    activations.look(retained.nbytes)
    others = activations.for_other_parts - weight.nbytes
    window.retain_at_most(others, budget, but_for=weight.part, even_wanted=True)
    most = min(residency.room - budget.window, activations.for_the_running_part)
    has_room = window.retain_at_most(most - weight.nbytes, budget)
    activations.note_retained(retained.nbytes + weight.nbytes * has_room)
    return has_room
