"""The library and the tests' own reference against PyTorch's results and its autograd."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.case import real_numbers
from tests.support.matrix import CASES

torch = pytest.importorskip("torch")
F = torch.nn.functional


def _torch_can_run(case):
    if len(case.axes) > 3:
        return False
    if case.pooling:
        modest = all(0 <= a.before == a.after <= a.taps // 2 for a in case.axes)
        plain = all(a.dilation == 1 for a in case.axes) and "complex" not in case.dtypes
        return modest and (plain or "max" in case.function)
    return True


def _pad(x, axes, mode):
    """By indexing, since PyTorch's own padding lacks one mode and limits the width of others."""
    for number, (axis, name) in enumerate(
        zip(axes, reference.each(mode, len(axes)), strict=True), 2
    ):
        with_zero = torch.cat([x, torch.zeros_like(x.narrow(number, 0, 1))], number)
        x = with_zero.index_select(number, torch.tensor(axis.sources(name) % (axis.size + 1)))
    return x


def _pool(case, x):
    """PyTorch has neither minima nor padding modes, so those are done around its own pooling."""
    axes, options, sign = case.axes, dict(case.options), -1 if case.function == "min_pool" else 1
    modes = reference.each(options.pop("padding_mode", "zeros"), len(axes))
    pairs = list(zip(axes, modes, strict=True))
    copied = [a._replace(before=0, after=0) if mode == "zeros" else a for a, mode in pairs]
    options["padding"] = [a.before if mode == "zeros" else 0 for a, mode in pairs]
    options["stride"] = [a.stride for a in axes]
    function = getattr(F, f"{'avg' if 'avg' in case.function else 'max'}_pool{len(axes)}d")
    found = function(sign * _pad(x, copied, modes), case.window, **options)
    # In ceil mode, it keeps a window that starts in padding that it takes for cells.
    kept = (..., *(slice(axis.out) for axis in axes))
    if not options.get("return_indices"):
        return sign * found[kept]
    cells = _pad(torch.arange(x[0, 0].numel()).reshape(1, 1, *x.shape[2:]), copied, modes)
    return sign * found[0][kept], cells.flatten()[found[1][kept]]


def _forward(case, x, weight, bias):
    if case.pooling:
        return _pool(case, x)
    axes, options = case.axes, case.options
    function = getattr(F, f"{case.function.split('_grad')[0]}{len(axes)}d")
    stride, dilation = [a.stride for a in axes], [a.dilation for a in axes]
    keywords = {"stride": stride, "dilation": dilation, "groups": options.get("groups", 1)}
    if case.function == "conv_transpose":
        y = function(x, weight, **keywords)
        for number, axis in enumerate(axes, start=2):
            sides = -axis.before, axis.size + axis.before - y.shape[number]
            y = F.pad(y.movedim(number, -1), sides).movedim(-1, number)
    else:
        y = function(_pad(x, axes, options.get("padding_mode", "zeros")), weight, **keywords)
    y = y if bias is None else y + bias.reshape(-1, *[1] * len(axes))
    return F.relu(y) if options.get("activation") else y


def _torch_results(case, operands, dtype):
    blanks = {"x": np.zeros(case.shape), "weight": np.zeros(case.window), "bias": None}
    tensors = {
        name: None if array is None else torch.tensor(array.astype(dtype), requires_grad=True)
        for name, array in (blanks | operands).items()
    }
    y = _forward(case, tensors["x"], tensors["weight"], tensors["bias"])
    if "grad" in case.function:
        variable = tensors["weight" if case.function == "conv_grad_weight" else "x"]
        y = torch.autograd.grad(y, variable, tensors["grad_output"])
    return [tensor.detach().numpy() for tensor in (y if isinstance(y, tuple) else [y])]


@pytest.mark.parametrize("case", list(filter(_torch_can_run, CASES)), ids=str)
def test_results_and_gradients(case):
    dtype = "complex128" if "complex" in case.dtypes else "float64"
    case = case.but(dtypes=dtype, out=None, precision="full")
    operands = case.operands(real_numbers)
    if case.pooling and "avg" not in case.function:
        operands["x"] = operands["x"].round()  # Ties.
    expected = _torch_results(case, operands, dtype)
    for results in (case.reference(operands), case.run(operands, device="cpu")):
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(
                got, wanted, rtol=0, atol=1e-10, equal_nan=False, strict=True
            )
