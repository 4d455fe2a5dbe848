"""What becomes of weights that meet a run which did not come from them."""

from collections.abc import Iterable

from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.progress import Progress


def objection(own: Position, offered: Iterable[Position], *, is_entering: bool, is_volunteer: bool) -> str:
    """Return why a peer at `own` can neither take the run's state nor give it its own, or an empty string."""
    trained = [each for each in offered if each.is_trained and not each.is_foreign]
    if not trained:
        return ""
    run = best_of(trained)
    if own.is_foreign:
        return (
            "this state was saved under another run's name, and this run already has a model that is trained for "
            f"{run.steps} steps. Load the right file, or give the new run a name of its own"
        )
    gives_way = best_of([own, run]) == run
    if gives_way and own.is_declared and own.lineage[:8] != run.lineage[:8]:
        return (
            f"its weights are declared as trained, and the run, which is at step {run.steps}, did not start from them. "
            "To train them, give the run a new name. To take the run's model, leave out trained_steps="
        )
    # A restart may be a period ahead of the last round. One that is far ahead is of another run.
    is_far_ahead = own.steps > 2 * run.steps and not (is_volunteer or run.generation)
    if is_entering and run.origin and not run.descends_from(own) and (is_far_ahead or not gives_way):
        return (
            f"it has restored a checkpoint of step {own.steps}, and the run, which is at step {run.steps}, has another "
            "origin. To go on from the checkpoint, give the run a new name. To take the run's model, do not load it"
        )
    return ""


def replacement(before: Progress, position: Position) -> str:
    """Return a warning if the state at `position` has replaced weights that somebody cared about."""
    own = before.position
    steps = max(own.steps, before.steps)
    if position.descends_from(own):
        is_rollback = position.generation > own.generation and own.rounds
        return f"The organiser has rolled the run back, and it is now at step {position.steps}." if is_rollback else ""
    if not (steps or own.samples or own.is_loaded):
        return ""
    return (
        f"This peer's weights, trained for {steps} steps, were replaced by those of the run, which has another origin "
        f"and is at step {position.steps}. To go on from them instead, give the run a new name."
    )
