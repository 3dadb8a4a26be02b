"""The training loop. Kinds of training differ only in the `source` and `learner` they give it."""

import time

from jgrpo.engines.protocol import Engine
from jgrpo.rollout.batch_source import BatchSource
from jgrpo.system import InputError, RunError, heap, hosts, interrupts
from jgrpo.training.builder import Learner
from jgrpo.training.cadence import Cadence
from jgrpo.training.recorder import Boundary, Recorder


def train_steps(
    at: Boundary,
    source: BatchSource,
    learner: Learner,
    engine: Engine,
    cadence: Cadence,
    recorder: Recorder,
) -> Boundary:
    """Trains from `at` to the last step. If it is stopped, it saves the last step it finished."""
    if learner.descent.scale and at.loss_scale:
        learner.descent.scale = at.loss_scale
    try:
        if not cadence.is_last(at.step) or recorder.owes_evaluation(at):
            engine.set_weights(learner.descent.weights(at.state), at.step)
        recorder.begin(at)
        while not cadence.is_last(at.step):
            with recorder.profiling(step := at.step + 1):
                hosts.check()  # Stops every host here if one has had a signal or a failure.
                started, rate = time.perf_counter(), cadence.learning_rate(step)

                # prompts -> rollouts -> rewards -> groups
                batch = source.next_batch(at.step)
                hosts.check()  # A signal may also have killed a reward worker, and cost a score.

                # groups -> packs -> host callback -> update
                state, metrics = learner.learn(at.state, batch, step, rate)
                metrics |= {"learning_rate": rate, "time/step": time.perf_counter() - started}
                at = Boundary(step, state, source.get_state(), metrics, learner.descent.scale)
                recorder.call_back(at, batch)  # The user's callbacks may make this step the last.
                heap.trim_if_grown()

                # update -> weights -> rollouts. If this fails, the step is still saved.
                if cadence.syncs(step):
                    engine.set_weights(learner.descent.weights(state), step)
                at.metrics.update({"time/step": time.perf_counter() - started})
                at.metrics.update(engine.take_metrics())
            recorder.finish_step(at)  # Checkpoint, evaluation, metrics and console.
    except (interrupts.Stopped, InputError, RunError) as cause:
        recorder.save_after_stop(at, cause)
        raise
    return at
