"""Prints the predictions and the accuracy of a digits.onnx bundle on the test set."""

import sys
from pathlib import Path

import nbuild
import numpy as np

DIRECTORY = Path(__file__).parent
SHADES = " .:-+*#%@"

images, labels = np.load(DIRECTORY / "samples.npz")["image"], np.load(DIRECTORY / "labels.npy")
bundle = nbuild.Bundle(sys.argv[1] if sys.argv[1:] else DIRECTORY / "out")
results = bundle.run_many({"image": image[None]} for image in images)
probabilities = np.concatenate([result["probabilities"] for result in results])
predictions = probabilities.argmax(1)

indices = [list(labels).index(digit) for digit in (2, 0, 4, 7)]
print()
for rows in images[indices, 0].transpose(1, 0, 2):
    print("  ".join("".join(SHADES[round(8 * pixel)] * 2 for pixel in row) for row in rows))
print("  ".join(f"{row.argmax()} ({row.max():.0%})".center(16) for row in probabilities[indices]))
correct_count = np.count_nonzero(predictions == labels)
print(f"\nAccuracy on {bundle.target.name}: {correct_count} of {len(labels)} test digits.")
