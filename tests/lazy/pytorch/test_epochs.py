"""The order of each pass over an `ArrayDataset`, and resuming one."""

import itertools
import json

import cubed
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import stored
from torchcubed import ArrayDataset
from torchcubed.lazy.pytorch.sources import Reader

VALUES = np.arange(90 * 8).reshape(90, 8)


@pytest.fixture
def make(tmp_path, lazy_spec):
    path = stored(tmp_path / "x.zarr", VALUES, (3, 8))

    def make(**options):
        x = cubed.from_zarr(path, spec=lazy_spec(allowed_mem="5kB"))
        return ArrayDataset(x, **{"window": 3, "batch_size": 7, "shuffle": True} | options)

    return make


def listed(batches, count=None):
    return [each.tolist() for (each,) in itertools.islice(batches, count)]


def test_each_pass_is_the_next_epoch_until_one_is_set(make):
    dataset = make()
    passes = [listed(dataset) for _ in range(3)]
    assert passes[0] != passes[1] != passes[2] != passes[0]
    dataset.set_epoch(1)
    assert listed(dataset) == listed(dataset) == passes[1]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_agree_on_the_epoch_of_each_pass(make, persistent):
    dataset, fixed = make(), make()
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader, other = (
        DataLoader(dataset, None, persistent_workers=each, **options) for each in (persistent, 0)
    )

    def expected(epoch):
        fixed.set_epoch(epoch)
        return listed(DataLoader(fixed, None, **options))

    def reseeded():
        torch.manual_seed(0)  # so that the loader's own seed repeats
        return listed(loader)

    assert [reseeded(), reseeded()] == [expected(0), expected(1)]
    next(iter(dataset)), next(iter(loader))
    at_once = list(map(listed, [iter(loader), iter(other)]))
    assert sorted(at_once) == sorted([expected(4), expected(5)])
    assert dataset.state_dict()["epoch"] == 6


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"batch_size": None}, {"crops": 2, "patch": (4,)}]
)
@pytest.mark.parametrize("taken", [0, 1, 8, 13])
def test_a_state_resumes_the_epoch_and_those_after_it(make, options, taken):
    first, second = make(**options), make(**options)
    listed(first)
    batches = iter(first)
    listed(batches, taken)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    assert listed(second) == listed(batches)
    assert listed(second) == listed(first)


def test_a_state_from_between_passes_begins_the_next(make):
    first, second = make(), make()
    listed(first)
    second.load_state_dict(first.state_dict())
    assert listed(second) == listed(first) != listed(make())


def test_setting_another_epoch_drops_a_loaded_state(make):
    first, second = make(), make()
    listed(first, 5)
    for epoch, left in [(0, 8), (1, 13)]:
        second.load_state_dict(first.state_dict())
        second.set_epoch(epoch)
        assert len(listed(second)) == left


def test_resuming_reads_only_what_is_left(make, monkeypatch):
    first, second, reads, read = make(), make(), [], Reader.read
    listed(first, 12)
    second.load_state_dict(first.state_dict())
    monkeypatch.setattr(Reader, "read", lambda *args, **kw: reads.append(1) or read(*args, **kw))
    listed(second)
    resumed = len(reads)
    listed(second)
    assert 0 < resumed < (len(reads) - resumed) / 3


def test_a_state_of_another_order_is_refused(make):
    first, second = make(), make(seed=4)
    listed(first, 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="seed was 0 and is 4"):
        listed(second)
    with pytest.raises(ValueError, match="not the state of an ArrayDataset"):
        second.load_state_dict({"_snapshot": {}})


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # torchdata calls it
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_torchdatas_loader_resumes(make, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        context = {"multiprocessing_context": "fork"} if options else {}
        return StatefulDataLoader(make(), None, **options, **context)

    first = loader()
    listed(first)
    batches, states = [], {}
    for (batch,) in first:
        batches.append(batch.tolist())
        states[len(batches)] = first.state_dict()
    ended, following = first.state_dict(), listed(first)
    for taken in (5, 12, 13):
        (second := loader()).load_state_dict(states[taken])
        assert [listed(second), listed(second)] == [batches[taken:], following]
    (second := loader()).load_state_dict(ended)
    assert listed(second) == following != batches
