"""Which models `serve` loads and unloads, with pretended processes and a pretended clock."""

import time
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode_node.settings import DecodeSettings
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import Placement
from launcher.placement.topology import read_topology
from launcher.serve.loader import Loader
from launcher.serve.managed_model import Machine, ManagedModel
from launcher.serve.plan import ModelPlan, NodePlan
from launcher.serve.planner import Budget, Wanted
from launcher.serve.residency import Memory, Occupant, choose_victims, fits, spare_bytes
from launcher.serve.size import ModelSize
from launcher.settings import ServeSettings
from tests.launcher.machines import server

LOAD_SECONDS = 5


class Desk:
    """Plays the router and the nodes of models whose sizes are given by name."""

    def __init__(self, monkeypatch, root, memory, sizes, pinned=(), idle_unload=None):
        self.now = 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.children = mock.Mock()
        self.children.start.side_effect = self._start
        topology = read_topology(server(root, sockets=1, cores=4))
        machine = Machine(self.children, topology, memory, 0, "token")
        measured = {name: ModelSize(size, size, (0,)) for name, size in sizes.items()}
        budget = Budget(Memory(memory, 1), memory, measured, dict.fromkeys(sizes, 0))
        self.loader = Loader(machine, budget)
        self.models = {}
        for name in sizes:
            placement = Placement(CpuList(range(4)), CpuList(), True)
            node = NodePlan("decode", DecodeSettings(model=name, device="cpu"), placement, {})
            plan = ModelPlan(name, ServeSettings(model=name), "generate", (node,), 0)
            self.models[name] = ManagedModel(Wanted(plan, name in pinned, idle_unload), machine)
            self.models[name].is_staged = False
        self.loader.models = list(self.models.values())

    def _start(self, *_):
        child = mock.Mock(ending=None, ready_at=self.now + LOAD_SECONDS)
        child.process.terminate.side_effect = lambda: setattr(child, "ending", "It exited")
        return child

    def report(self, name, **usage):
        self.models[name].usage = replace(self.models[name].usage, **usage)

    def run(self, seconds):
        for _ in range(seconds * 4):
            self.now += 0.25
            for name, model in self.models.items():
                ready = {n.address for n in model.nodes if self.now >= n.child.ready_at}
                self.report(name, ready=frozenset(ready))
                if model.phase == "loaded" and model.usage.waiting_since:
                    self.report(name, waiting_since=None, last_used=self.now)
            self.loader.step()

    def use(self, *names):
        for name in names:
            self.report(name, waiting_since=self.now)
            self.run(LOAD_SECONDS + 3)

    def phases(self):
        return {name: each.phase for name, each in self.models.items() if each.phase != "unloaded"}

    def loaded(self):
        return "".join(name for name, phase in self.phases().items() if phase == "loaded")


@pytest.fixture
def desk(monkeypatch, tmp_path):
    return lambda *given, **options: Desk(monkeypatch, tmp_path, *given, **options)


def test_the_least_recently_used_go_and_only_as_many_as_the_memory_takes(desk):
    desk = desk(10, {"a": 3, "b": 3, "c": 3, "d": 4, "e": 7})
    desk.use("a", "b", "c", "a", "d")
    assert desk.loaded() == "acd"
    desk.use("e")
    assert desk.loaded() == "ae"  # d alone is too little, and with d gone a fits


def test_a_pinned_model_loads_unasked_and_stays(desk):
    desk = desk(10, {"a": 5, "b": 5, "c": 5}, pinned="a", idle_unload=60)
    desk.use("b", "c")
    assert desk.loaded() == "ac"
    desk.run(50)
    assert desk.loaded() == "ac"
    desk.run(15)
    assert desk.loaded() == "a"


def test_an_idle_model_goes_before_a_busy_one_that_was_used_earlier(desk):
    desk = desk(10, {"a": 5, "b": 5, "c": 5})
    desk.use("a", "b")
    desk.report("a", open_requests=1)
    desk.use("c")
    assert desk.loaded() == "ac"


def test_a_busy_model_finishes_its_requests_and_reopens_if_the_other_is_not_wanted(desk):
    desk = desk(10, {"a": 6, "b": 6}, idle_unload=20)
    desk.use("a")
    desk.report("a", open_requests=1)
    desk.use("b")
    desk.run(100)
    assert desk.phases() == {"a": "closing"}
    desk.report("b", waiting_since=None)
    desk.run(1)
    assert desk.phases() == {"a": "loaded"}


def test_models_that_are_always_in_demand_take_turns_of_their_load_time(desk):
    desk = desk(10, {"a": 6, "b": 6, "c": 3, "d": 10})
    served = []
    for _ in range(120):
        for name, model in desk.models.items():
            desk.report(name, waiting_since=model.usage.waiting_since or desk.now)
        desk.run(1)
        served += desk.loaded()
        assert sum(desk.loader.budget.sizes[name].least_bytes for name in desk.phases()) <= 10
    assert min(map(served.count, "abcd")) >= 3 * LOAD_SECONDS


def test_a_model_that_is_alone_is_tried_whatever_its_size(desk):
    desk = desk(10, {"a": 11})
    desk.use("a")
    assert desk.loaded() == "a"


def test_a_failed_load_is_refused_for_a_while_and_then_tried_again(desk):
    desk = desk(10, {"a": 6})
    desk.report("a", waiting_since=desk.now)
    desk.run(1)
    desk.models["a"].nodes[0].child.ending = "The node exited with status 1"
    desk.run(1)
    listing = desk.models["a"].listing()
    assert (listing.hold, listing.settings.decode) == ("failed", ())
    assert "status 1" in listing.failure
    desk.run(10 + LOAD_SECONDS)
    assert desk.loaded() == "a"


def test_a_model_whose_nodes_are_refused_is_read_anew_but_only_once(desk):
    desk = desk(10, {"a": 6})
    desk.use("a")
    model = desk.models["a"]
    first_key = model.key
    for phase in ("loading", "unloaded"):
        desk.report("a", refusals={model.nodes[0].address: "refused: its config digest is 1"})
        desk.run(1)
        assert (model.phase, model.key != first_key) == (phase, True)
    assert "its config digest" in model.failure


def test_the_cores_are_divided_anew_at_each_load_and_unload(desk):
    desk = desk(10, {"a": 5, "b": 5}, pinned="a", idle_unload=20)
    desk.run(LOAD_SECONDS + 1)
    desk.use("b")
    assert str(desk.children.start.call_args.args[2].cpus) == "2-3"
    desk.run(30)
    told = desk.models["a"].nodes[0].child.tell.call_args_list
    assert [str(call.args[0]) for call in told] == ["0-3", "0-1", "0-3"]


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.integers(0, 9))), st.integers(1, 20))
def test_the_victims_make_room_and_none_is_needless(models, size):
    needed, budget = Memory(size), Memory(20, 1)
    occupants = {
        str(key): Occupant(str(key), Memory(taken), False, is_busy, False, used)
        for key, (taken, is_busy, used) in enumerate(models)
    }
    victims = choose_victims(needed, budget, [], list(occupants.values()))
    kept = [needed, *(each.memory for key, each in occupants.items() if key not in victims)]
    assert fits(kept, budget)
    assert not any(fits([*kept, occupants[key].memory], budget) for key in victims)


def test_models_share_a_card_by_their_parts_of_it():
    assert fits([Memory(0, 0.1), Memory(0, 0.2), Memory(0, 0.7)], Memory(1, 1))
    assert not fits([Memory(0, 0.9), Memory(0, 0.9)], Memory(1, 1))


@pytest.mark.parametrize(("budget", "spare"), [(20, 8), (11, 2), (8, -1)])
def test_kv_caches_grow_only_into_memory_that_no_model_needs(budget, spare):
    assert spare_bytes([4], [3, 5], budget) == spare
