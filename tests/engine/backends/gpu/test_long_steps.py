from kvrelay.internal.scheduling.cost import Cost
from tests.decode_node.test_scheduler import add
from tests.decode_node.test_staging import make_scheduler


def test_prompts_are_cut_so_that_no_step_is_long_enough_to_look_stuck():
    scheduler = make_scheduler(staging=1)
    scheduler.cost = lambda: Cost(0, 0.125, 0)
    short, long = add(scheduler, [1] * 4), add(scheduler, [2] * 40)
    assert scheduler.schedule().batch == [(short, 4), (long, 8)]
