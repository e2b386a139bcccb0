"""Rows of the kind "this call beside that peer". Each module here has a list named `SUITES`.

SUITES = [
    Suite("gaussians", cpu=5, cuda=8, pairs=[
        stand_in("sigma-2:u16", "ndimage.gaussian_filter", [Noise((999, 1001), "u2")], 2),
        Pair("box", [Noise((1, 3, 99, 99))], lambda x: gpuconv.avg_pool2d(x, 3),
             {"torch": lambda x: torch_function("avg_pool2d")(x, 3)}),
    ]),
]

Importing a module must be cheap and need no peer: arrays and imports wait until a row is run.
"""

from importlib import import_module
from pkgutil import iter_modules


def discover():
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return [suite for module in modules for suite in module.SUITES]
