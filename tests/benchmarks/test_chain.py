import itertools

import pytest

from benchmarks.gpu.chain import cut
from kvrelay.internal.scheduling.cost import Cost

WORK = Cost(0, 1000, 1)


@pytest.mark.parametrize("speeds", [[1], [1] * 8, [2, 1, 0.5]])
def test_cuts_give_every_link_the_same_time(speeds):
    spans = itertools.pairwise([0, *cut(WORK, 4095, speeds)])
    times = [WORK.seconds(*span) / speed for span, speed in zip(spans, speeds, strict=True)]
    assert times == pytest.approx([WORK.seconds(0, 4095) / sum(speeds)] * len(speeds), rel=0.01)


def test_the_slowest_link_still_gets_a_token():
    assert cut(WORK, 100, [1e-9, 1, 1e-9, 1e-9]) == [1, 98, 99, 100]
