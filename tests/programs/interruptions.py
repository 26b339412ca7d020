"""Random updates through every writer, ended at a random moment and repeated by another process.

Before the repeat, what is read is the old data, the new data, or an error that says what to do.
It is run as a script, so that the process that forks has no threads of other tests.
"""

import errno
import itertools
import logging
import os
import random as randomness
import shutil
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import cubed
import dask
import numpy as np
import xarray as xr
import zarr
from cubed.core.optimization import multiple_inputs_optimize_dag
from zarr.storage import LocalStore

import torchcubed
from tests.programs.updates import Update, random_update
from torchcubed.chunks.stored import StoredArray
from torchcubed.lazy import finish_write, to_zarr

WRITERS = [
    *("store", "store new", "overwrite", "region"),
    *("dataset new", "dataset r+", "dataset a", "dataset w", "dataset region"),
    *("append", "append queue", "append unlabelled"),
    *("tree new", "tree r+", "tree w"),
    *("netcdf new", "netcdf w", "netcdf a", "netcdf many"),
]
# These also write values that come from elsewhere over the old ones.
OVERWRITERS = ["store", "region", "dataset r+", "dataset a", "dataset region", "tree r+"]
KINDS = [*((writer, True) for writer in WRITERS), *((writer, False) for writer in OVERWRITERS)]
ENDINGS = ["full disk", signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
PLANNING = [{}, {}, {"optimize_graph": False}, {"optimize_function": multiple_inputs_optimize_dag}]
DIMS = ("t", "x")


@dataclass
class Trial:
    writer: str
    update: Update
    is_delayed: bool
    planning: dict
    zarr_format: int
    has_work_dir: bool
    reads_target: bool
    is_joint: bool  # whether queued writes are computed together

    def __post_init__(self):
        self.kind, _, self.mode = self.writer.partition(" ")
        self.group = "g" if self.kind == "tree" else None
        self.copies = 3 if self.mode in ("queue", "unlabelled") else 1
        self.is_delayed |= self.copies > 1

    def prepare(self, folder):
        folder.mkdir()
        old = self._dataset(self.update.inputs())
        if self.kind == "netcdf":
            for name in "ab":
                (old[[name]] if self.mode == "many" else old).to_netcdf(folder / f"{name}.nc")
            return
        encoding = {name: {"chunks": chunks} for name, chunks in self.update.chunks.items()}
        old.to_zarr(folder / "s", group=self.group, encoding=encoding, zarr_format=self.zarr_format)

    def write(self, folder, computing=lambda: None):
        """The user's script. It calls `computing` between a delayed call and its `compute`."""
        work_dir = folder / "work" if self.has_work_dir else None
        spec = cubed.Spec(work_dir, allowed_mem="200MB", array_namespace=torchcubed, compile=False)
        rows, path = self.update.shape[0], folder / "s"
        results = self.update.results_of({name: self._open(folder, name, spec) for name in "ab"})
        new = self._dataset(results)
        now = not self.is_delayed
        options = {"compute": now, **(self.planning if now else {})}
        if self.kind == "store":
            targets = [folder / f"new-{n}" if self.mode else path / n for n in results]
            later = cubed.store(list(results.values()), targets, **options)
        elif self.kind == "overwrite":
            later = [to_zarr(results["a"], path, "a", overwrite=True, **options)]
        elif self.kind == "region":
            later = [to_zarr(results["a"][1:-1], path / "a", region=np.s_[1:-1,], **options)]
        elif self.kind == "append":
            options = {"compute": now, "chunkmanager_store_kwargs": self.planning}
            # The first two are equal, so that without labels they are the same call.
            parts = [self._dataset(results, rows * (n + 1)) + n // 2 for n in range(self.copies)]
            later = [part.to_zarr(path, append_dim="t", **options) for part in parts]
        elif self.mode == "many":
            paths = [folder / "a.nc", folder / "b.nc"]
            later = xr.save_mfdataset([new[["a"]], new[["b"]]], paths, compute=now)
        elif self.kind == "netcdf":
            path = folder / ("new.nc" if self.mode == "new" else "a.nc")
            later = new.to_netcdf(path, mode="a" if self.mode == "a" else "w", compute=now)
        else:
            options = {"compute": now, "chunkmanager_store_kwargs": self.planning}
            if self.mode == "region":
                new, options["region"] = new.isel(t=slice(1, -1)), {"t": slice(1, rows - 1)}
            elif self.mode == "new":
                path = folder / "new"
            else:
                options["mode"] = self.mode
            new = new.assign(c=new.a) if self.mode == "a" else new
            new = xr.DataTree.from_dict({"g": new}) if self.group else new
            later = new.to_zarr(path, zarr_format=self.zarr_format, **options)
        if self.is_delayed:
            computing()
            if self.kind == "append" and self.is_joint:
                dask.compute(*later, scheduler="sync")
            elif self.kind == "append":
                for each in later:
                    each.compute()
            elif isinstance(later, list | tuple):
                cubed.compute(*later, _return_in_memory_array=False, **self.planning)
            else:
                later.compute(**self.planning)

    def expected(self):
        old, new = self.update.inputs(), self.update.on_numpy()
        if self.kind == "append":
            added = [n // 2 for n in range(self.copies)]
            return {name: np.concat([old[name], *(new[name] + n for n in added)]) for name in new}
        if "region" in self.writer:
            new = {n: np.concat([old[n][:1], new[n][1:-1], old[n][-1:]]) for n in new}
        if self.kind in ("overwrite", "region"):
            return old | {"a": new["a"]}
        return new | {"c": new["a"]} if self.writer == "dataset a" else new

    def stored(self, folder):
        if self.kind == "netcdf":
            names = {"new": ["new.nc"], "many": ["a.nc", "b.nc"]}.get(self.mode, ["a.nc"])
            dataset = xr.merge([xr.load_dataset(folder / name) for name in names], join="exact")
        elif self.kind in ("store", "overwrite", "region"):
            paths = {n: folder / (f"new-{n}" if self.mode else f"s/{n}") for n in "ab"}
            return {name: zarr.open_array(path, mode="r")[...] for name, path in paths.items()}
        else:
            path = folder / ("new" if self.mode == "new" else "s")
            dataset = xr.open_zarr(path, group=self.group, chunks=None, consolidated=True).load()
            assert dataset.identical(
                xr.open_zarr(path, group=self.group, chunks=None, consolidated=False)
            )
        assert dataset.t.values.tolist() == list(range(dataset.sizes["t"]))
        return {name: variable.values for name, variable in dataset.items()}

    def check_not_mixed(self, folder):
        """For writers that change an array's values and keep its shape."""
        spec = cubed.Spec(allowed_mem="200MB", array_namespace=torchcubed, compile=False)
        old, new = self.update.inputs(), self.expected()
        for name in "ab":
            try:
                x = cubed.from_zarr(folder / "s", path=f"{self.group or ''}/{name}", spec=spec)
                values = np.asarray((x + 0).compute())
            except ValueError as error:
                assert "finish_write" in str(error)
            else:
                assert np.array_equal(values, old[name]) or np.array_equal(values, new[name])

    def _dataset(self, arrays, start=0):
        times = np.arange(self.update.shape[0]) + start
        labels = {} if self.mode == "unlabelled" else {"t": times}
        return xr.Dataset({name: (DIMS, x) for name, x in arrays.items()}, labels)

    def _open(self, folder, name, spec):
        if self.kind == "netcdf":
            chunks = dict(zip(DIMS, self.update.chunks[name], strict=True))
            path = folder / f"{name if self.mode == 'many' else 'a'}.nc"
            return xr.open_dataset(path, chunks=chunks, from_array_kwargs={"spec": spec})[name].data
        if (
            self.kind == "append" or not self.reads_target
        ):  # data that are the same whatever the store holds
            return cubed.from_array(self.update.inputs()[name], self.update.chunks[name], spec=spec)
        return cubed.from_zarr(folder / "s", path=f"{self.group or ''}/{name}", spec=spec)


class Moments:
    """Counts the changes to stores, and ends the process just before one of them."""

    def __init__(self, at=None, ending=None):
        self._counter, self._at, self._ending, self._spared = itertools.count(), at, ending, 0
        for owner, name in [(LocalStore, "set"), (StoredArray, "write")]:
            setattr(owner, name, self._watched(getattr(owner, name), needs_room=True))
        for name in ("delete", "delete_dir"):
            setattr(LocalStore, name, self._watched(getattr(LocalStore, name)))
        rename, watched = os.replace, self._watched(os.replace)
        os.replace = lambda a, b: (rename if ".partial" in str(a) else watched)(a, b)
        self.moment = self._watched(lambda: None)  # at which nothing is written

    def count(self):
        return next(self._counter)

    def spare_one(self):
        """A store that a delayed call has made exists, so xarray refuses to make it again."""
        self._spared = 1

    def _watched(self, function, needs_room=False):
        def call(*args, **options):
            if self._spared:
                self._spared -= 1
            elif self._at is None:
                self.count()
            elif (now := self.count()) >= self._at and self._ending == "full disk":
                if needs_room or now == self._at:
                    raise OSError(errno.ENOSPC, "an injected fault")
            elif now == self._at:
                os.kill(os.getpid(), self._ending)
            return function(*args, **options)

        return call


def in_child(job):
    """The job's result, which is a number below 255, or minus the signal that ended it."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 255
    try:
        signal.alarm(120)
        code = job() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def check(trial, folder, random):
    def written(place, moments):
        trial.write(place, moments.spare_one if trial.mode == "new" else moments.moment)
        if trial.writer in ("append", "append queue"):  # its labels show that it was made
            moments.moment()

    def whole():
        written(folder / "whole", moments := Moments())
        return min(moments.count(), 254)

    def interrupted():
        try:
            written(cut, Moments(at, ending))
        except KeyboardInterrupt:
            return 1
        except OSError as error:
            assert "an injected fault" in str(error)
            return 1

    def repeated():
        if trial.writer in OVERWRITERS:
            trial.check_not_mixed(cut)
        try:
            trial.write(cut)
        except (FileNotFoundError, ValueError) as error:
            if trial.copies > 1 and "finish_write" in str(error):  # of a later append in the queue
                finish_write(cut / "s")
                return trial.write(cut)
            # The script reads a store that is halfway through its replacing, or has other chunks.
            assert trial.writer in ("dataset w", "tree w", "overwrite")
            assert isinstance(error, FileNotFoundError) or "finish_write" in str(error)
            assert finish_write(cut / "s", path="a" if trial.kind == "overwrite" else None)

    folder.mkdir()
    trial.prepare(folder / "whole")
    shutil.copytree(folder / "whole", cut := folder / "cut")
    count = in_child(whole)
    assert 0 < count < 255
    # Most moments are writes of chunks, and the last few are each of another kind.
    at = random.randrange(random.choice([0, max(count - 14, 0)]), count)
    ending = random.choice(ENDINGS)
    try:
        outcome = in_child(interrupted)
        assert outcome in (0, 1, -signal.SIGTERM, -signal.SIGKILL)
        assert not outcome or in_child(repeated) == 0
        for each in (folder / "whole", cut):
            np.testing.assert_equal(trial.stored(each), trial.expected())
            assert not [*each.rglob(".torchcubed/*"), *each.rglob("staged-*")]
    except BaseException as error:
        error.add_note(f"{trial}, ended by {ending!r} at {at} of {count}")
        raise
    shutil.rmtree(folder)


def random_trial(writer, reads_target, random):
    update = random_update(random)
    last = update.stores["a"]
    update = replace(update, stores={"a": last, "b": update.stores.get("b", last)})
    update.lines.append(f"{last} = {last} + a + 1")  # so that applying it twice shows
    is_delayed, has_work_dir = random.random() < 0.4, random.random() < 0.6
    planning, zarr_format = random.choice(PLANNING), random.choice([2, 3])
    return Trial(
        writer,
        update,
        is_delayed,
        planning,
        zarr_format,
        has_work_dir,
        reads_target,
        random.random() < 0.5,
    )


def main(folder, seed, trials):
    warnings.simplefilter("ignore")
    logging.disable()
    for writer in ("dataset w", "netcdf w"):  # so that no child has anything to import
        warm = random_trial(writer, True, randomness.Random(0))
        warm.prepare(folder / writer)
        warm.write(folder / writer)
    for number in range(trials):
        random = randomness.Random(f"{seed} {number}")
        check(random_trial(*KINDS[number % len(KINDS)], random), folder / str(number), random)
    print("passed", trials)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
