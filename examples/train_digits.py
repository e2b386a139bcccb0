"""Train a small CNN on scikit-learn's digits, with gpuconv and NumPy or CuPy alone.

It needs the `examples` dependency group: pip install -e . --group examples
"""

import argparse
from importlib import import_module
from math import prod

import numpy as np
from sklearn.datasets import load_digits

import gpuconv

# The last filter covers its whole input, which makes it a fully connected layer.
SHAPES = (16, 1, 3, 3), (32, 16, 3, 3), (10, 32, 4, 4)
BATCH = 32


def digits(rng):
    """Shuffled (samples, 1, 8, 8) images and their one-hot labels."""
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(labels))
    images = images[order].reshape(-1, 1, 8, 8).astype(np.float32) / 16
    return images, np.eye(10, dtype=np.float32)[labels[order], :, None, None]


def initial_parameters(rng):
    """Each layer's weight and bias in turn."""
    weights = (rng.normal(0, (2 / prod(shape[1:])) ** 0.5, shape) for shape in SHAPES)
    return [array.astype(np.float32) for w in weights for array in (w, np.zeros(len(w)))]


def forward(parameters, x):
    w1, b1, w2, b2, w3, b3 = parameters
    h1 = gpuconv.conv2d(x, w1, b1, padding="same", activation="relu")
    h2 = gpuconv.conv2d(h1, w2, b2, padding="same", activation="relu")
    pooled = gpuconv.max_pool2d(h2, 2)
    return h1, h2, pooled, gpuconv.conv2d(pooled, w3, b3)


def loss_and_gradients(parameters, x, labels, xp):
    """The mean cross-entropy, and its gradient with respect to each parameter."""
    w1, _, w2, _, w3, _ = parameters
    h1, h2, pooled, logits = forward(parameters, x)
    logits -= logits.max(axis=1, keepdims=True)
    log_chances = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))

    d3 = (xp.exp(log_chances) - labels) / len(x)
    d_pooled = gpuconv.conv_grad_input(d3, w3, pooled.shape)
    d2 = gpuconv.max_pool_grad(d_pooled, h2, (2, 2)) * (h2 > 0)
    d1 = gpuconv.conv_grad_input(d2, w2, h1.shape, padding="same") * (h1 > 0)
    return -(log_chances * labels).sum() / len(x), [
        gpuconv.conv_grad_weight(d1, x, w1.shape, padding="same"),
        d1.sum(axis=(0, 2, 3)),
        gpuconv.conv_grad_weight(d2, h1, w2.shape, padding="same"),
        d2.sum(axis=(0, 2, 3)),
        gpuconv.conv_grad_weight(d3, pooled, w3.shape),
        d3.sum(axis=(0, 2, 3)),
    ]


def train(xp, epochs=12, seed=0):
    """Gradient descent with momentum. Returns the accuracy on the quarter that is held out."""
    rng = np.random.default_rng(seed)
    images, labels = map(xp.asarray, digits(rng))
    seen = len(images) * 3 // 4
    parameters = [xp.asarray(array) for array in initial_parameters(rng)]
    velocities = [xp.zeros_like(array) for array in parameters]
    for epoch in range(epochs):
        rate, losses = 0.05 * (1 - epoch / epochs), []
        for batch in xp.asarray(rng.permutation(seen)[seen % BATCH :].reshape(-1, BATCH)):
            loss, gradients = loss_and_gradients(parameters, images[batch], labels[batch], xp)
            losses.append(loss)
            for array, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
                velocity[...] = 0.9 * velocity + gradient
                array -= rate * velocity
        print(f"epoch {epoch + 1:2}/{epochs}: loss {float(sum(losses)) / len(losses):.4f}")

    logits = forward(parameters, images[seen:])[-1]
    accuracy = float((logits.argmax(axis=1) == labels[seen:].argmax(axis=1)).mean())
    print(f"accuracy on {len(logits)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="keep everything in CuPy arrays")
    train(import_module("cupy" if parser.parse_args().gpu else "numpy"))
