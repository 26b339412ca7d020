"""DataArrays in and out of `map_batches` and `map_tiles`. It imports no xarray."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from torchcubed.lazy.build import Lazy, Shape
from torchcubed.models.results import Path

_LONGITUDES = ("lon", "longitude", "degrees_east")


def is_labelled(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("xarray"), "DataArray", ()))


def check_aligned(name: str, arrays: Sequence[Any]) -> None:
    """Rows are paired by position, so they must have the same labels."""
    found = [x for x in arrays if is_labelled(x)]
    dims = list(dict.fromkeys(x.dims[0] for x in found))
    if len(dims) > 1:
        raise ValueError(f"{name} needs the same first dimension in each array, not {dims}")
    indexes = [x.indexes[dims[0]] for x in found if dims[0] in x.indexes]
    if not all(indexes[0].equals(each) for each in indexes[1:]):
        raise ValueError(
            f"{name} was given arrays with different labels along {dims[0]!r}: use xarray.align"
        )


def _origins(given: Shape, made: Shape) -> Sequence[int | None]:
    """For each axis of a result, the input's axis that has its place and length, or None."""
    if len(given) == len(made):
        return [axis if n == given[axis] else None for axis, n in enumerate(made)]
    shared, origins = min(len(given), len(made)) - 1, list[int | None]([0] + [None] * len(made[1:]))
    # One equal length may be chance, as for ten classes of an image that is ten pixels wide.
    if shared > 1 and given[-shared:] == made[-shared:]:
        origins[-shared:] = range(len(given) - shared, len(given))
    return origins


def labelled_rows(y: Lazy, arrays: Sequence[Any], path: Path) -> Any:
    """A result of `map_batches`, as a DataArray if one of `arrays` is."""
    found = [x for x in arrays if is_labelled(x)]
    if not found:
        return y
    first = found[0]
    dims = [
        _unused(f"dim_{axis}", [first]) if origin is None else first.dims[origin]
        for axis, origin in enumerate(_origins(first.shape, y.shape))
    ]
    result = _named(type(first)(y, dims=dims), path)
    for x in reversed(found):
        kept = set(dims) if x is first else {dims[0]}
        gone = [name for name, each in x.coords.items() if not kept.issuperset(each.dims)]
        result = result.assign_coords(x.drop_vars(gone).coords)
    return result


def _named(result: Any, path: Path) -> Any:
    """A result in a dict is named by its key. xarray would take the lazy array's own name."""
    result.name = path[-1] if path and isinstance(path[-1], str) else None
    return result


def aligned_by_name(
    name: str, arrays: Sequence[Any], where: Any, ndim: int
) -> tuple[tuple[Any, ...], Any]:
    """The arrays and the mask, with each DataArray's axes in the order of the one that has most."""
    found = [x for x in arrays if is_labelled(x)]
    if not found or max(x.ndim for x in found) < ndim:
        return tuple(arrays), where
    main = _main(found)
    lead, space = main.dims[: -ndim - 1], main.dims[-ndim:]

    def aligned(x: Any, is_mask: bool) -> Any:
        if not is_labelled(x) or (x is main and not is_mask):
            return x
        channels = [dim for dim in x.dims if dim not in (*lead, *space)]
        if len(channels) > 1 or not (is_mask or set(space) <= set(x.dims)):
            raise ValueError(
                f"{name} was given an array with the dimensions {x.dims}. Beside one for channels, "
                f"each must have {space}, and may have any of {lead}"
            )
        for dim in set(x.indexes) & set(main.indexes) & {*lead, *space}:
            if not x.indexes[dim].equals(main.indexes[dim]):
                raise ValueError(
                    f"{name} was given arrays with different labels along {dim!r}: use xarray.align"
                )
        if not channels and (is_mask or set(lead) & set(x.dims)):
            channels = [_unused("channel", [x, main])]
        dims = [*(lead if channels else ()), *channels, *space]
        return x.expand_dims([dim for dim in dims if dim not in x.dims]).transpose(*dims)

    return tuple(aligned(x, is_mask=False) for x in arrays), aligned(where, is_mask=True)


def _main(arrays: Sequence[Any]) -> Any:
    return max(arrays, key=lambda x: x.ndim)


def _unused(dim: str, arrays: Sequence[Any]) -> str:
    while any(dim in x.dims or dim in x.coords for x in arrays):
        dim += "_"
    return dim


def labelled_image(
    y: Lazy, arrays: Sequence[Any], leading: int, scales: Sequence[Fraction], path: Path
) -> Any:
    """A result of `map_tiles`, labelled likewise. `y` has `leading` axes before its channels."""
    found, ndim = [x for x in arrays if is_labelled(x)], len(scales)
    if not found:
        return y
    main = _main(found)
    lead, space = main.dims[: -ndim - 1], main.dims[-ndim:]
    dims = [*(_unused(f"dim_{axis}", found) for axis in range(leading - len(lead))), *lead]
    if y.ndim > leading + ndim:
        is_kept = main.shape[-ndim - 1 : -ndim] == (y.shape[leading],)
        dims.append(main.dims[-ndim - 1] if is_kept else _unused("channel", found))
    result = _named(type(main)(y, dims=[*dims, *space]), path)
    resized = {dim: scale for dim, scale in zip(space, scales, strict=True) if scale != 1}
    for x in [*reversed(found), main]:
        changed = {dim for dim in x.dims if x.sizes[dim] != result.sizes.get(dim)} | set(resized)
        coords = x.coords.to_dataset()
        stale = {key: c.variable for key, c in coords.coords.items() if changed & set(c.dims)}
        result = result.assign_coords(coords.drop_vars(stale).coords)
        for key, each in stale.items():
            if changed & set(each.dims) <= set(resized):
                result.coords[key] = _resampled(key, each, resized, result.sizes)
    result.attrs = dict(found[0].attrs)
    if "grid_mapping" in found[0].encoding:  # where rioxarray and odc-geo name the CRS's coordinate
        result.encoding["grid_mapping"] = found[0].encoding["grid_mapping"]
    if resized and ndim > 1:
        result = result.copy(deep=False)
        for each in (result.variable, *result.coords.variables.values()):
            each.attrs = _with_pixel_size(each.attrs, float(1 / scales[-1]), float(1 / scales[-2]))
    return result


def _resampled(
    key: Hashable, coordinate: Any, scales: Mapping[Hashable, Fraction], sizes: Mapping[Any, int]
) -> Any:
    """At the centres of the new pixels: linearly for numbers and times, and else the nearest."""
    attrs, result = dict(coordinate.attrs), coordinate.to_base_variable()
    is_longitude = str(key).lower() in _LONGITUDES or attrs.get("units") in _LONGITUDES
    for dim in scales.keys() & set(result.dims):
        centres = (np.arange(sizes[dim]) + 0.5) / float(scales[dim]) - 0.5
        last = result.sizes[dim] - 1
        if result.dtype.kind not in "iufmM" or not last:
            result = result.isel({dim: centres.round().clip(0, last).astype(int)})
            continue
        result = result.astype(float) if result.dtype.kind in "iu" else result
        lower = centres.clip(0, last - 1).astype(int)
        start = result.isel({dim: lower})
        step = result.isel({dim: lower + 1}) - start
        if is_longitude:  # neighbours may lie on either side of the date line
            step = step - 360 * (step / 360).round()
        result = (start + step * type(result)(dim, centres - lower)).astype(result.dtype)
        if "resolution" in attrs and result.ndim == 1:
            attrs["resolution"] /= float(scales[dim])
    result.attrs = attrs
    return result


def _with_pixel_size(attrs: Mapping[Any, Any], across: float, down: float) -> dict[Any, Any]:
    """The attributes of a raster whose pixels are so many times as wide and as high."""
    attrs = dict(attrs)
    if isinstance(text := attrs.get("GeoTransform"), str):  # GDAL's order
        terms = np.array(text.split(), float) * (1, across, down, 1, across, down)
        attrs["GeoTransform"] = " ".join(map(str, terms.tolist()))
    affine = (across, down, 1, across, down, 1, 1, 1, 1)
    for key, factors in [("transform", affine), ("res", affine[:2])]:
        if isinstance(old := attrs.get(key), tuple | list | np.ndarray) and len(old) <= len(
            factors
        ):
            attrs[key] = tuple((np.array(old, float) * factors[: len(old)]).tolist())
    return attrs
