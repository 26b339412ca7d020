"""xarray's public API, one call to a line. `census.scope` defines the names that they use.

A line that is indented continues the one before. What follows `#` lists what is allowed:
`computes` while it is built, as on Dask; `numpy` in a task, for what torch lacks; `loaded`, a
result in memory; `declared`, the dtype that xarray declares for lazy arrays and not that in memory.
"""

CALLS = {}

CALLS["arithmetic"] = """
da + db, da - 1, 2 * da, da / db, da // 2, da % 2, da ** 2, -da, abs(da), +da
da > db, da == db, da != 1, da <= 0.5
mask & (db > 0), mask | (db > 0), mask ^ (db > 0), ~mask
ints << 1, ints >> 1, ints / 255, ints * 0.5, ints // 3, mask * da
da * np.float32(2), da + np.arange(5), np.arange(5) * da, da - loaded, loaded - da
da - da.mean("time"), da * da.x, ds * 2, ds - ds.mean("time"), ds / da
da.isel(x=slice(1, None)) + db.isel(x=slice(4))
np.exp(da), np.sqrt(abs(da)), np.maximum(da, db), np.arctan2(da, db), np.isfinite(da), np.sin(ds)
np.divmod(ints, 3), np.modf(da), np.deg2rad(da), np.log1p(abs(da)), np.sign(da)
xr.ufuncs.cos(da), xr.ufuncs.hypot(da, db), xr.ufuncs.isnan(ds), xr.ufuncs.fmax(da, 0)
in_place(da, lambda a: a.__iadd__(1)), in_place(da, lambda a: a.__imul__(db)), da
da.round(1), ds.round(), da.clip(-0.5, 0.5), da.clip(min=db), ints.clip(max=3)
da.astype("float64"), ints.astype("uint8"), mask.astype(int), ds.astype("float32")
(da + 1j * db).real, (da + 1j * db).imag, (da + 1j * db).conj(), da.conjugate()
da.isnull(), da.notnull(), ints.isnull(), ds.notnull()
da.isin([0.5, 1]), ints.isin([1, 2, 3]), ints.isin(ints.isel(time=0))
da.where(db > 0), da.where(db > 0, 0), da.where(mask, db), ints.where(mask), ds.where(mask)
da.where(lambda a: a > 0, lambda a: -a), da.where(da.x > 2), loaded.where(mask)
xr.where(da > 1, da, xr.zeros_like(da)), xr.where(mask, 1, 0), xr.where(mask, 1.5, ints)
da.where(da.isel(time=1, y=1, drop=True) > 0, drop=True)  # computes
da.where(da.x > 2, drop=True)
da.fillna(0), da.fillna(db), ds.fillna({"a": 1}), da.fillna(da.mean("time"))
da.combine_first(db), ds.combine_first(ds.isel(time=slice(5)))
xr.zeros_like(da), xr.ones_like(ds), xr.full_like(da, 3), xr.full_like(ints, np.nan, "float32")
xr.ones_like(da) + da, xr.full_like(ds, {"a": 1, "b": 2, "n": 3})
da.pipe(np.negative), ds.map(abs), ds.assign(c=lambda d: d.a * d.b), ds.eval("a + b")
xr.polyval(da, xr.DataArray([1.0, 2.0, 3.0], coords={"degree": [0, 1, 2]}))
"""

CALLS["reductions"] = """
da.sum(), da.sum("time"), da.sum(["y", "x"]), da.sum("time", skipna=False), ints.sum("x")
da.sum("time", min_count=20), da.sum(min_count=1), mask.sum("time"), ds.sum("time")
da.mean(), da.mean("time"), da.mean("x", skipna=False), ints.mean("y"), mask.mean(), ds.mean("x")
da.std(), da.std("time", ddof=1), ints.std("x"), ds.std(["time", "y"])
da.var("time"), da.var("x", skipna=False), ds.var("time", ddof=1)
(db + np.float32(1e4)).std("time") - (db + np.float32(1e4)).astype(float).std("time") < 1e-3
da.min(), da.min("time"), da.max("y"), da.max("x", skipna=False), ints.max("time"), ds.min("x")
da.prod("y"), da.prod("x", min_count=5), ints.prod("y"), ds.prod("y")
mask.all("time"), mask.any(), mask.any(["y", "x"]), (ds > 0).all("x")
da.count(), da.count("time"), ds.count("x")
da.median("time"), da.median(), da.median(["y", "x"]), ints.median("x"), ds.median("time")
da.median("time", skipna=False)
da.quantile(0.9, "time"), da.quantile([0.1, 0.5], ["time", "x"]), ds.quantile(0.3, "y")
da.quantile(0.4), da.quantile(0.4, "x", method="nearest"), da.quantile(0.5, "x", skipna=False)
db.argmax("time"), db.argmin("x"), ints.argmax("y"), ds[["b", "n"]].argmin("time")
da.fillna(0).argmax("time", skipna=False)
db.argmax(["y", "x"]), db.argmin(...)
da.idxmax("x"), da.idxmin("y"), ints.idxmax("x"), da.idxmax("x", fill_value=-1), ds.idxmin("x")
da.idxmax("time"), db.idxmin("time", skipna=False)  # numpy
da.rank("time"), da.rank("x", pct=True), ints.rank("time"), ds.rank("y")
da.reduce(np.nanmax, "time"), db.reduce(np.mean, ["y", "x"]), ds.reduce(np.sum, "x")
da.mean("time", keepdims=True), da.sum("y", keep_attrs=False), db.reduce(np.ptp, "time")
da.integrate("x"), db.integrate("time", datetime_unit="D"), ds.integrate(["y", "x"])
da.cumulative_integrate("x"), ds.cumulative_integrate("time", datetime_unit="D")
da.cumsum("time"), da.cumsum("x", skipna=False), ints.cumsum(["y", "x"]), ds.cumsum("time")
da.cumprod("y"), ds.cumprod("y")
da.dropna("time", thresh=17), da.dropna("x", how="all"), ds.dropna("y")  # computes
"""

CALLS["statistics"] = """
da.weighted(weights).mean("y"), da.weighted(weights).mean(["y", "x"]), ds.weighted(weights).mean()
da.weighted(weights).sum("y"), da.weighted(weights).sum_of_weights("y")
da.weighted(weights).std("y"), da.weighted(weights).var(), da.weighted(weights).sum_of_squares("y")
da.weighted(abs(db)).mean("time"), loaded.weighted(mask).mean("x"), ints.weighted(ints).sum("x")
np.sqrt(((da - db) ** 2).weighted(weights).mean(["y", "x"]))
da.weighted(weights).quantile([0.25, 0.6], dim=["y", "x"]), da.weighted(ints).quantile(0.5)
da.weighted(abs(db)).quantile(0.3, dim="time", skipna=False)
xr.corr(da, db, "time"), xr.corr(da, db), xr.corr(da, ints.T, ["y", "x"])
xr.corr(da.isel(x=1, y=1, drop=True), db, "time"), xr.corr(loaded, db[3:], "time")
xr.cov(da, db, "time"), xr.cov(da, ints, "time", ddof=0), xr.cov(db, weights, "y")
xr.corr(da, db, ["y", "x"], weights=weights), xr.cov(da, db, ["y", "x"], weights=weights)
xr.dot(db, weights), db.dot(db, dim="time"), db @ weights, xr.dot(db, ints, weights, dim=...)
xr.cross(db.isel(x=slice(3)), da.isel(x=slice(3)), dim="x")
da.polyfit("x", 1), db.polyfit("time", 1)
db.polyfit("x", 2, full=True)[["polyfit_coefficients", "polyfit_residuals"]], ds.polyfit("y", 1)
xr.polyval(db.x, db.polyfit("x", 2).polyfit_coefficients)
db[0].curvefit("x", lambda x, a, b: a * x + b).curvefit_coefficients.round(3)  # numpy
"""

CALLS["selection"] = """
da[0], da[-1, 1:3], da[..., 2], da[3:17:4], da[2, 1, 3], da[:0]
da.isel(y=slice(None, None, -1)), da.isel(time=slice(19, 2, -3)), ds.isel(time=5, drop=True)
da.isel(time=[7, 2, 2, 22]), da.isel(time=[1, 9], x=[4, 0], y=1), da[[0, 5], :, [1, 2]]
da.isel(time=np.arange(23) % 3 == 0), da[da.time.dt.month == 2], da.isel(x=[])
da.isel(y=points(0, 3, 1), x=points(4, 4, 0)), ds.isel(time=points(22, 0, 9), x=points(1, 3, 2))
da.isel(x=xr.DataArray([[0, 1], [4, 2]], dims=["u", "v"]))
da.isel(time=xr.DataArray([3, 20, 1, 8, 8], dims="x"))
da.isel(x=db.argmax("x")), db.isel(db.argmax(["y", "x"]))
da.isel(x=db.isel(time=0, y=0, drop=True).argmax("x"))
da.isel(time=mask.isel(x=1, y=1, drop=True)), da[db.mean(["y", "x"]) > 0]  # computes
da.sel(time="2000-03"), da.sel(y=slice(0, 30)), da.sel(x=[4.0, 1.0]), ds.sel(x=2, method="pad")
da.sel(y=points(-31.0, 12.0), x=points(0.2, 6.0), method="nearest"), da.loc["2000-02":, :, 4.0]
da.head(time=8), da.tail(time=3, x=2), da.thin(time=3), ds.head(2)
da.drop_sel(x=[1.0]), da.drop_isel(time=[0, 8]), ds.drop_vars("a"), ds.drop_dims("y").assign(c=da)
da.squeeze(), da[:1].squeeze("time"), ds[["a", "n"]], ds.filter_by_attrs(units="K")
da.sortby("x", ascending=False), ds.sortby(["y", "time"], ascending=False)
da.sortby(db.isel(x=0, y=0, drop=True))  # computes
da.reindex(x=[0.0, 3.0, 7.0]), ints.reindex(y=[10.0, 11.0], x=[1.0, 9.0], fill_value=-1)
da.reindex(x=[0.4, 3.9], method="nearest"), da[::2].reindex_like(da), ds.reindex(y=[1.0, 2.0])
da[::2].reindex(time=da.time, method="ffill"), ds.reindex(x=[9.0, 1.0], y=[10.0, 3.0])
xr.align(da[2:], db[:9]), xr.align(da[2:], db[:9], join="outer")
xr.concat([da, da[:3]], "time").drop_duplicates("time"), ds.query(x="x > 1")
assigned(da, 0, 1), assigned(da, {"time": slice(5, 16), "x": 2}, -1), da
assigned(da, {"time": [1, 9], "x": [0, 4]}, 7), assigned(da, {"y": [3, 0]}, db.isel(y=[3, 0]))
assigned(da, {"y": points(0, 3), "x": points(4, 1)}, points(1.0, 2.0))
assigned(da, {"time": points(0, 9), "x": points(4, 1)}, 5), assigned(ds, {"x": 1}, 0)
in_place(da, lambda a: a.loc.__setitem__({"time": "2000-02"}, 0)), assigned(da, ..., db)
"""

CALLS["shapes"] = """
da.T, da.transpose("x", "time", "y"), ds.transpose("y", ...)
da.expand_dims("z"), da.expand_dims(z=3, axis=1), ds.expand_dims(z=[1, 2])
da.stack(cell=["y", "x"]), da.stack(all=[...]), ds.stack(cell=["x", "time"])
da.stack(cell=["y", "x"]).unstack(), ints.stack(cell=["y", "x"]).isel(cell=slice(2, 17)).unstack()
ds.to_dataarray(), ds.to_dataarray().to_dataset("variable"), da.to_dataset()
ds.to_stacked_array("z", ["time"]), ds.to_stacked_array("z", ["time"]).to_unstacked_dataset("z")
xr.broadcast(da[0, 0], db), da[0].broadcast_like(db)
xr.concat([da, db], "time"), xr.concat([da, ints], "member"), xr.concat([ds, ds[["a"]]], "time")
xr.concat([da[:3], loaded[3:12], da[12:]], "time"), xr.concat([da[0], da[5]], "time")
xr.merge([da[2:], db[:9]], join="outer"), ds.merge(da.rename("c")), ds.assign(c=da[:5])
xr.combine_by_coords([ds.isel(time=slice(9, None)), ds.isel(time=slice(9))])
xr.combine_nested([[da[:4, :1], da[:4, 1:]], [da[4:, :1], da[4:, 1:]]], ["time", "y"])
da.roll(time=3), da.roll(x=-1, y=2, roll_coords=True), ds.roll(time=9)
da.rename(x="lon"), da.swap_dims(x="u"), da.assign_coords(c=db[0]), da.reset_index("x")
da.assign_coords(c=db[0, :, :].drop_vars("time")).pipe(lambda a: a.copy() + a)
da.copy(), ds.copy(deep=True), da.copy(data=db.data), da.assign_attrs(a=1), da.drop_attrs()
ds.set_coords("b").reset_coords(), ds.rename_vars(a="c"), ds.drop_indexes("x"), ds.drop_encoding()
da.chunk(time=-1), da.chunk({"x": 2, "y": 1}), ds.chunk(4), da.chunk("auto"), da.variable.chunk(3)
ds.assign(c=loaded).chunk(time=5), ds.assign(b=db.chunk(time=4)).unify_chunks()
xr.unify_chunks(da, db.chunk(x=2)), da.chunk(time=5) + db.chunk(time=3, x=2)
da.persist(), (ds * 2).persist()  # computes
da.convert_calendar("noleap"), da.convert_calendar("360_day", align_on="date").mean("time")
xr.DataTree.from_dict({"one": ds, "two": ds * 2}).mean("time").chunk(x=2)["two"].to_dataset()
"""

CALLS["windows"] = """
da.rolling(time=3).mean(), da.rolling(time=9, center=True, min_periods=2).mean()
da.rolling(time=4).sum(), ints.rolling(x=2).sum(), ds.rolling(time=3).sum()
da.rolling(time=3, min_periods=1).max(), da.rolling(x=3).min(), da.rolling(time=5).count()
da.rolling(time=5).std(), da.rolling(time=5, min_periods=3).var(), da.rolling(y=2).prod()
da.rolling(time=3).median(), da.rolling(y=2, x=3, min_periods=1).mean()
db.rolling(time=3).argmax(), db.rolling(x=3).argmin()
da.rolling(time=3).construct("window"), da.rolling(x=2, center=True).construct("w", stride=2)
da.rolling(time=3).reduce(np.nanmax), da.rolling(time=4).sum().groupby("time.year").max()
da.cumulative("time").sum(), da.cumulative("time").max(), da.cumulative("x").mean()
ds.cumulative("time", min_periods=3).min(), da.cumulative("time").std()
da.coarsen(time=4, boundary="trim").mean(), da.coarsen(y=2, x=2, boundary="pad").sum()
da.coarsen(time=5, boundary="pad", side="right").max(), ds.coarsen(y=2).min()
da.coarsen(time=3, boundary="trim").std(), da.coarsen(y=2).median(), da.coarsen(y=4).count()
mask.coarsen(y=2).any(), da.coarsen(y=2).construct(y=["row", "within"]), da.coarsen(y=2).var()
da.shift(time=2), ints.shift(x=-1), ds.shift(time=9, y=1, fill_value=0)
da.diff("time"), da.diff("x", 2), ints.diff("time"), ds.diff("y", label="lower")
da.differentiate("x"), db.differentiate("time", datetime_unit="D"), ds.differentiate("y", 2)
da.pad(time=2), ints.pad(x=(1, 0), constant_values=0), ds.pad(y=1, mode="edge")
da.pad(x=2, mode="reflect"), da.pad(time=9, mode="wrap"), da.pad(y=2, mode="symmetric")
db.pad(x=2, mode="mean"), db.pad(x=2, mode="linear_ramp"), db.pad(time=1, mode="maximum")
da.ffill("time"), da.ffill("time", limit=1), da.bfill("x"), ds.bfill("time", limit=2)
da.interpolate_na("time"), da.interpolate_na("x", max_gap=3), da.interpolate_na("time", limit=1)
da.interp(x=[0.5, 3.0, 9.0]), db.interp(y=[0.0, 20.0], x=[1.5]), ds.interp(x=2.5)
db.interp(y=points(0.0, 20.0), x=points(1.5, 6.0)), db.interp(x=[0.4, 5.0], method="nearest")
db[::2].interp_like(db), db.interp(time=["2000-02-03"])
db.interp(x=[0.5, 3.0], method="cubic"), da.interpolate_na("x", "nearest")  # numpy declared
"""

CALLS["groups"] = """
months.mean(), months.sum(), months.count(), ds.groupby("time.season").mean()
months.min(), months.max(), months.prod(), months.sum(min_count=3), months.mean(skipna=False)
months.std(), months.var(ddof=1), months.mean(...), months.mean("x")
months.median(), months.quantile(0.3), months.quantile([0.2, 0.8])
months.first(), months.last(), ints.groupby("time.month").first()
months.cumsum(), ds.groupby("time.season").cumsum()
months.cumprod()
mask.groupby("time.month").any(), mask.groupby("time.season").all()
months - months.mean(), months / loaded.groupby("time.month").std()
ds.groupby("time.season") - ds.groupby("time.season").mean()
months.map(lambda a: a - a.mean("time")), months.reduce(np.nanmax), months[2]
months.fillna(months.mean()), months.where(months.mean() > 0)
da.groupby("time.dayofyear").mean(), da.groupby(["time.year", "time.season"]).mean()
da.groupby(regions).mean(), ds.groupby(regions).max()
da.groupby(regions) - da.groupby(regions).min()
da.groupby_bins("x", [0, 1.5, 2.5, 3, 9]).mean(), ds.groupby_bins("y", 2).count()
da.groupby(x=BinGrouper([-1, 2, 9]), time=TimeResampler("QS")).sum()
da.groupby(time=SeasonGrouper(["DJF", "MAM", "JJAS"])).mean()
months.shuffle_to_chunks()
da.resample(time="MS").mean(), ds.resample(time="QS").sum(), da.resample(time="5D").max()
da.resample(time="2MS").std(), da.resample(time="QS").median(), da.resample(time="YS").count()
da.resample(time="QS").first(), da.resample(time="QS").last(), da.resample(time="QS").quantile(0.5)
da.resample(time="10D").ffill(), da.resample(time="10D").bfill(), da.resample(time="10D").nearest()
da.resample(time="34D").asfreq(), da.resample(time="QS").map(lambda a: a.max("time"))
db.resample(time="10D").interpolate("linear")
noleap.groupby("time.month").mean(), noleap.resample(time="QS").mean(), noleap.sel(time="2000-03")
"""

CALLS["lazy labels"] = """
da.assign_coords(n=ints).groupby(n=UniqueGrouper(labels=np.arange(9))).mean()
db.groupby_bins(da, [-1, 0, 1, 3]).sum(), da.groupby_bins(ints, [1, 4, 7], right=False).mean()
da.groupby_bins(ints, [1, 4, 7], include_lowest=True).max()
"""

CALLS["functions"] = """
ufunc(np.hypot, da, db), ufunc(lambda a: a * 2, ds), xr.apply_ufunc(np.exp, da, dask="allowed")
ufunc(np.nanmax, db, input_core_dims=[["time"]], kwargs={"axis": -1}, output_dtypes=["float32"])
ufunc(np.sort, db, input_core_dims=[["y"]], output_core_dims=[["y"]])
ufunc(lambda a: (a.min(-1), a.max(-1)), db, input_core_dims=[["x"]], output_core_dims=[[], []])
ufunc(lambda a, w: (a * w).sum(-1), db, weights, input_core_dims=[["y"], ["y"]],
  dask_gufunc_kwargs={"allow_rechunk": True})
ufunc(lambda a: a[..., :2], db, input_core_dims=[["time"]], output_core_dims=[["two"]],
  dask_gufunc_kwargs={"output_sizes": {"two": 2}})
ufunc(lambda a: float(a[0] - a[-1]), db, input_core_dims=[["time"]], vectorize=True,
  output_dtypes=[float])  # numpy
xr.apply_ufunc(np.fft.rfft, db, input_core_dims=[["time"]], output_core_dims=[["f"]],
  dask="allowed")
da.map_blocks(lambda a: a * a.x), ds.map_blocks(lambda d: d.a + d.n)  # numpy
xr.map_blocks(lambda a, b, k, m=0: (a * b * k + m).T, da, [db, 2], {"m": 1})  # numpy
ds.chunk(time=-1).map_blocks(lambda d: d.assign(b=d.b.mean("time"), c=d.a.count("time")))  # numpy
da.chunk(time=-1).map_blocks(lambda a: a.groupby("time.month").max(), template=months.max()
  .chunk(month=-1, y=3, x=-1))  # numpy
da.assign_coords(c=db[0].drop_vars("time"), k=1).map_blocks(lambda a: a.expand_dims(z=2))  # numpy
xr.decode_cf(ints.assign_attrs(scale_factor=0.5, add_offset=1.0, _FillValue=3).to_dataset())
"""

CALLS["times and text"] = """
when.dt.year, when.dt.month, when.dt.dayofyear, when.dt.hour, when.dt.dayofweek  # numpy
when.dt.season, when.dt.is_leap_year, when.dt.days_in_month, when.dt.quarter  # numpy
when.dt.floor("D"), when.dt.ceil("h"), when.dt.round("D"), when.dt.isocalendar()  # numpy
when.dt.strftime("%Y/%m"), when.dt.date, when.dt.decimal_year  # numpy
da.idxmax("time").dt.dayofyear, when.where(when.x > 1).dt.month  # numpy computes
(when - when[0]).dt.days.astype(float), (when - when[0]).dt.total_seconds()  # numpy computes
when + np.timedelta64(1, "D"), when > when[3], when.isnull(), when.diff("time")  # numpy
when.max("time"), when.min(), (when - when[0]) / np.timedelta64(1, "h")  # numpy
when.mean("time")  # numpy computes
bounds.dt.month, bounds.dt.dayofyear, bounds.dt.floor("D"), bounds.dt.season  # numpy computes
bounds.diff("side")  # numpy computes declared
bounds[3:9], xr.concat([bounds, bounds], "time"), bounds.T  # numpy computes
bounds.assign_coords(noleap.time.coords).resample(time="QS").mean()  # numpy computes
bounds.assign_coords(noleap.time.coords).groupby("time.month").first()  # numpy computes
bounds.mean("side"), bounds.max("time"), bounds.isnull(), bounds > bounds[3]  # numpy computes
bounds.persist(), bounds.dt.strftime("%Y-%m")  # numpy computes
words.str.len(), words.str.contains("a")  # numpy
words.str.upper(), words.str.replace("a", "ooo")  # numpy declared
words.str[:2], words.str.cat(words, sep="-"), words.str.pad(6)  # numpy declared
words.str.startswith("r"), words == "rain", words[::-1]  # numpy
words.astype(object).where(words != "ice", None).fillna("none")  # numpy
words.astype(object).str.title(), words.astype(object).where(words != "ice")  # numpy
"""

CALLS["to memory"] = """
da.values, da.to_numpy(), np.asarray(da), float(da.max()), da[1, 1, 1].compute().item()  # loaded
ds.compute(), da.copy().load(), ds.as_numpy(), da.to_series(), ds.to_dataframe()  # loaded
da[0].to_pandas(), da.to_masked_array().filled(0), ints.to_dict(), bool(mask.any())  # loaded
da.equals(db), da.equals(da + 0), ds.identical(ds * 1), da.broadcast_equals(loaded)  # loaded
xr.testing.assert_allclose(da, loaded), xr.testing.assert_equal(da, loaded)  # loaded
"""
