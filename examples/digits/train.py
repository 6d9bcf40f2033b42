"""Trains digits.onnx, a small convolutional network, in NumPy. It needs scikit-learn.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from sklearn.datasets import load_digits

DIRECTORY = Path(__file__).parent
FILTER_COUNT, TEST_SET_SIZE = 16, 300
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 3000, 32, 0.05
NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) {
    [conv] features = Conv <pads = [1, 1, 1, 1]> (image, filters, filter_bias)
    [relu] active = Relu(features)
    [pool] pooled = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    [flatten] row = Flatten(pooled)
    [dense] scores = Gemm(row, dense_weights, dense_bias)
    [softmax] probabilities = Softmax(scores)
}
"""


def compute_gradients(weights: dict, images: np.ndarray, labels: np.ndarray) -> dict:
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    features = np.einsum("ncyxij,fcij->nfyx", patches, weights["filters"], optimize=True)
    active = np.maximum(features + weights["filter_bias"][:, None, None], 0)
    row = active.reshape(-1, FILTER_COUNT, 4, 2, 4, 2).mean((3, 5)).reshape(len(images), -1)
    exponentials = np.exp(row @ weights["dense_weights"] + weights["dense_bias"])

    d_scores = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(10)[labels]) / len(
        images
    )
    d_pooled = (d_scores @ weights["dense_weights"].T).reshape(-1, FILTER_COUNT, 4, 4)
    d_features = d_pooled.repeat(2, 2).repeat(2, 3) / 4 * (active > 0)
    return {
        "filters": np.einsum("ncyxij,nfyx->fcij", patches, d_features, optimize=True),
        "filter_bias": d_features.sum((0, 2, 3)),
        "dense_weights": row.T @ d_scores,
        "dense_bias": d_scores.sum(0),
    }


def main() -> None:
    rng, data = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(data.target))
    images, labels = np.float32(data.images[order, None] / 16), data.target[order]
    weights = {
        "filters": rng.normal(0, 0.4, (FILTER_COUNT, 1, 3, 3)),
        "filter_bias": np.zeros(FILTER_COUNT),
        "dense_weights": rng.normal(0, 0.05, (FILTER_COUNT * 16, 10)),
        "dense_bias": np.zeros(10),
    }
    momentum = dict.fromkeys(weights, 0)
    for _ in range(STEP_COUNT):
        batch = rng.integers(TEST_SET_SIZE, len(images), BATCH_SIZE)
        for name, gradient in compute_gradients(weights, images[batch], labels[batch]).items():
            momentum[name] = 0.9 * momentum[name] + gradient
            weights[name] -= LEARNING_RATE * momentum[name]

    model = onnx.parser.parse_model(NETWORK)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, DIRECTORY / "digits.onnx")
    np.savez_compressed(DIRECTORY / "samples.npz", image=images[:TEST_SET_SIZE])
    np.save(DIRECTORY / "labels.npy", np.uint8(labels[:TEST_SET_SIZE]))
    seven = images[list(labels).index(7), 0]
    Image.fromarray(np.uint8(seven * 255)).save(DIRECTORY / "seven.png")


if __name__ == "__main__":
    main()
