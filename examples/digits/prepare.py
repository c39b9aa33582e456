"""Splits scikit-learn's handwritten digits into train.npz, validation.npz and test.npz.

The images are from E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", in the
UCI Machine Learning Repository. They come with scikit-learn, so nothing is downloaded.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import numpy as np
from scipy.ndimage import shift
from sklearn.datasets import load_digits

# A digit is still the same digit one pixel to the side, so each gives five images to learn from.
MOVES = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]


def main() -> None:
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    parts = zip(["train", "validation", "test"], np.split(order, [1097, 1447]))
    for name, rows in parts:
        moves = MOVES if name == "train" else MOVES[:1]
        moved = [shift(digits.images[rows] / 16, (0, *move), order=0) for move in moves]
        images = np.concatenate(moved).reshape(-1, 64)
        np.savez(f"{name}.npz", images=images, labels=np.tile(digits.target[rows], len(moves)))
        print(f"{name}.npz has {len(images)} images")


if __name__ == "__main__":
    main()
