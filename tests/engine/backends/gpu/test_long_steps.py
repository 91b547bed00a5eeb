from decode_node.step.pages import _LONGEST_GPU_STEP_SECONDS
from kvrelay.internal.scheduling.cost import Cost
from tests.decode_node.test_scheduler import add
from tests.decode_node.test_staging import make_scheduler


def test_prompts_are_cut_so_that_no_step_is_long_enough_to_look_stuck():
    scheduler = make_scheduler(staging=1)
    scheduler.config = scheduler.config._replace(max_step_seconds=_LONGEST_GPU_STEP_SECONDS)
    scheduler.cost = lambda: Cost(0, 0.125, 0)
    short, long = add(scheduler, [1] * 4), add(scheduler, [2] * 40)
    assert scheduler.schedule().batch == [(short, 4), (long, 8)]
