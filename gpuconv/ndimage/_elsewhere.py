"""The names of `scipy.ndimage` that are neither convolution nor pooling."""

from typing import NoReturn

_KINDS = {
    "rank filters": "median_filter percentile_filter rank_filter",
    "filters that call a function": "generic_filter generic_filter1d generic_gradient_magnitude "
    "generic_laplace vectorized_filter",
    "Fourier filters": "fourier_ellipsoid fourier_gaussian fourier_shift fourier_uniform",
    "interpolation": "affine_transform geometric_transform map_coordinates rotate shift "
    "spline_filter spline_filter1d zoom",
    "labels or measurements": "center_of_mass extrema find_objects histogram label "
    "labeled_comprehension maximum maximum_position mean median minimum minimum_position "
    "standard_deviation sum sum_labels value_indices variance watershed_ift",
    "binary morphology": "binary_closing binary_dilation binary_erosion binary_fill_holes "
    "binary_hit_or_miss binary_opening binary_propagation generate_binary_structure "
    "iterate_structure",
    "distance transforms": "distance_transform_bf distance_transform_cdt distance_transform_edt",
}
_NOT_IN_CUPY = {
    "distance_transform_bf",
    "distance_transform_cdt",
    "geometric_transform",
    "watershed_ift",
}


def refuse(name: str) -> NoReturn:
    message = f"module 'gpuconv.ndimage' has no attribute {name!r}"
    for kind, names in _KINDS.items():
        if name in names.split():
            message += f": gpuconv has no {kind}; use scipy.ndimage.{name}"
            if name not in _NOT_IN_CUPY:
                message += f", or cupyx.scipy.ndimage.{name} for CuPy arrays"
    raise AttributeError(message)
