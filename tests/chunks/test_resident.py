import numpy as np
import pytest
import torch

from tests.devices import simulated
from torchcubed.chunks import values
from torchcubed.chunks.prefetch import Allowance
from torchcubed.chunks.resident import ResidentTable
from torchcubed.devices.driver import CPU

ELEMENTS = 10_000
ROOM = ELEMENTS * 8 + 2000  # for one chunk


@pytest.fixture
def device():
    simulated.register()
    return torch.device("sim", 0)


def chunk(fill, device=CPU):
    return values.from_host(np.full(ELEMENTS, float(fill)), device)


def table_with(budgets):
    spilled = {}

    def spill(name, coords, value):
        spilled[name, coords] = values.to_host(value)[0]

    return ResidentTable(budgets, spill), spilled


def test_chunks_go_to_the_device_then_the_host_then_the_store(device):
    table, spilled = table_with({device: ROOM, CPU: ROOM})
    for index in range(3):
        table.keep("a", chunk(index, device), {(index,): None})
    assert [list(table.locate("a", (index,))) for index in range(3)] == [[device], [CPU], []]
    assert values.to_host(table.get("a", (1,)))[0] == 1
    assert table.get("a", (2,)) is None and spilled == {("a", (2,)): 2}


def test_eviction_loses_nothing_and_closes_the_device(device):
    table, spilled = table_with({device: 3 * ROOM, CPU: ROOM})
    table.keep("a", chunk(1, device), {(0,): None})
    table.keep("a", chunk(2, device), {(1,): None})
    table.keep_copy("input", (0,), chunk(3, device), recycle=False)
    table.evict(device)
    kept = [table.get("a", (index,)) for index in range(2)]
    assert {*spilled.values(), *(values.to_host(each)[0] for each in kept if each)} == {1, 2}
    assert table.get_copy("input", (0,), device) is None
    assert not table.reserve(device, 1)


def test_a_block_is_kept_as_its_chunks():
    table, _ = table_with({CPU: 2 * ROOM})
    block = values.from_host(np.arange(10), CPU)
    table.keep("a", block, {(0,): (slice(0, 4),), (1,): (slice(4, 10),)})
    np.testing.assert_array_equal(values.to_host(table.get("a", (1,))), np.arange(4, 10))


def test_copies_of_inputs_give_way_to_intermediates():
    table, spilled = table_with({CPU: ROOM})
    table.keep_copy("input", (0,), chunk(0), recycle=False)
    table.keep("a", chunk(1), {(0,): None})
    assert table.get_copy("input", (0,), CPU) is None and not spilled


@pytest.mark.parametrize(("recycle", "kept"), [(False, [0, 1]), (True, [0, 2])])
def test_a_full_table_replaces_the_least_recently_used_copy_only_if_asked(recycle, kept):
    table, _ = table_with({CPU: 2 * ROOM})
    for index in range(3):
        table.get_copy("input", (0,), CPU)
        table.keep_copy("input", (index,), chunk(index), recycle=recycle)
    assert [index for index in range(3) if table.locate("input", (index,))] == kept


def test_each_device_is_served_its_own_copy(device):
    table, _ = table_with({device: ROOM, CPU: ROOM})
    table.keep_copy("input", (0,), chunk(0), recycle=False)
    assert values.device_of(table.get_copy("input", (0,), device)) == CPU
    table.keep_copy("input", (0,), chunk(0, device), recycle=False)
    for place in (device, CPU):
        assert values.device_of(table.get_copy("input", (0,), place)) == place


def test_a_retried_task_is_counted_once_and_a_late_one_not_at_all():
    table, _ = table_with({CPU: 2 * ROOM})
    for fill in range(3):
        table.keep("a", chunk(fill), {(0,): None})
    assert values.to_host(table.get("a", (0,)))[0] == 2
    table.free("a")
    table.keep("a", chunk(3), {(0,): None})
    with pytest.raises(LookupError, match="freed"):
        table.get("a", (0,))
    assert table.reserve(CPU, 2 * ROOM)


def test_an_allowance_holds_its_share_of_the_budget_until_it_settles():
    table, _ = table_with({CPU: 100})
    allowance = Allowance(table, 0.5)
    assert allowance.take(40) and not allowance.take(20)
    allowance.give_back(40)
    assert not table.reserve(CPU, 100)
    allowance.settle()
    assert table.reserve(CPU, 100) and not allowance.take(1)
