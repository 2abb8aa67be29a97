"""Linear networks in mpmath: an oracle for Hessians too ill-conditioned for float64."""

import mpmath
import numpy as np

from tests.oracles import flat

_DIGITS = 130
_exact = np.vectorize(lambda number: mpmath.mpf(float(number)), otypes=[object])


def _gradient(vector, shapes, moments, hidden, entries, on_inputs, decay):
    """By hand, through the second moments of each layer's input and a last 1."""
    layers, start = [], 0
    for out, inputs, bias in shapes:
        matrix = vector[start : (start := start + out * inputs)].reshape(out, inputs)
        column = vector[start : (start := start + out)] if bias else np.zeros(out, object)
        layers.append(np.block([[matrix, column[:, None]], [np.zeros((1, inputs), object), 1]]))
    (second, cross), seen = moments, []
    for index, layer in enumerate(layers):
        spread = np.array([hidden if index else on_inputs] * (len(second) - 1) + [0])
        second = second + np.diag(spread * second.diagonal())
        seen.append((second, cross, spread))
        weights = np.pad(layer[:-1, :-1], (0, 1))
        noise = entries * weights**2 @ second.diagonal()
        second, cross = layer @ second @ layer.T + np.diag(noise), cross @ layer.T
    on_second = np.diag([1] * (len(second) - 1) + [0]).astype(object)
    on_cross, parts = -2 * np.eye(*cross.shape, dtype=int).astype(object), []
    for layer, (second, cross, spread), (_, _, bias) in reversed(
        list(zip(layers, seen, shapes, strict=True))
    ):
        weights = np.pad(layer[:-1, :-1], (0, 1))
        slope = 2 * on_second @ layer @ second + on_cross.T @ cross + 2 * decay * weights
        slope += 2 * entries * weights * np.outer(on_second.diagonal(), second.diagonal())
        parts = [slope[:-1, :-1].ravel(), slope[:-1, -1][: len(slope) * bias], *parts]
        on_second = layer.T @ on_second @ layer + np.diag(
            entries * on_second.diagonal() @ weights**2
        )
        on_second, on_cross = on_second + np.diag(spread * on_second.diagonal()), on_cross @ layer
    return np.concatenate(parts)


def precise_spectrum(x, y, w, *, hidden=0.0, entries=0.0, on_inputs=0.0, decay=0.0):
    """The non-zero eigenvalues at the minimizer nearest to `w`, and the number of zeros.

    `hidden`, `entries` and `on_inputs` are the masks' variances, `(1 - p) / p`.
    """
    with mpmath.workdps(_DIGITS):
        x, y = _exact(np.column_stack([x, np.ones(len(x))])), _exact(y)
        moments = x.T @ x / len(x), y.T @ x / len(x)
        shapes = [
            (*layer[0].shape, True) if isinstance(layer, tuple) else (*layer.shape, False)
            for layer in w
        ]
        settings = shapes, moments, *_exact([hidden, entries, on_inputs, decay])
        point, step = _exact(flat(w)), mpmath.mpf(10) ** -60
        moves = step * np.eye(len(point), dtype=int)

        def hessian(point):
            here = _gradient(point, *settings)
            rows = np.array([_gradient(point + move, *settings) - here for move in moves]) / step
            return here, mpmath.matrix(((rows + rows.T) / 2).tolist())

        for _ in range(30):  # Levenberg and Marquardt's steps, which leave the zeros alone
            slope, matrix = hessian(point)
            scales = np.array([matrix[i, i] or 1 for i in range(len(point))])
            size = mpmath.sqrt(slope @ (slope / scales) / (point @ (point * scales)))
            if size < 1e-45:
                break
            damped = matrix + mpmath.diag((size * scales).tolist())
            point = point - np.array(list(mpmath.lu_solve(damped, mpmath.matrix(slope.tolist()))))
        values = np.array(list(mpmath.eigsy(matrix, eigvals_only=True)), float)
    zero = np.abs(values) < 1e-35
    assert size < 1e-45
    assert values[~zero].min() > 1e-30
    return np.sort(values[~zero]), int(zero.sum())
