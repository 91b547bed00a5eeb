from prefill_node.links import core_pool
from prefill_node.settings import PrefillSettings


def test_nodes_are_in_one_pool_if_they_mark_the_same_cores_in_the_same_file(tmp_path):
    def pool(marks, cpus, borrow_cpus):
        (tmp_path / marks).touch()
        return core_pool(
            PrefillSettings(
                model="", core_marks=str(tmp_path / marks), cpus=cpus, borrow_cpus=borrow_cpus
            )
        )

    assert pool("a", (0,), (1,)) == pool("a", (1,), (0,))
    assert len({pool("a", (0,), (1,)), pool("a", (2,), (3,)), pool("b", (0,), (1,))}) == 3
    assert not core_pool(PrefillSettings(model="", cpus=(0,)))
