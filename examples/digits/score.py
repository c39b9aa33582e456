"""Loads best.pickle, and tries it on the images that had no part in training or choosing it."""

# mypy: disable-error-code="import-not-found"

import pickle
from pathlib import Path

import numpy as np


def main() -> None:
    model, test = pickle.loads(Path("best.pickle").read_bytes()), np.load("test.npz")
    right = (model.predict(test["images"]) == test["labels"]).sum()
    print(f"it reads {right} of {len(test['labels'])} unseen digits correctly")


if __name__ == "__main__":
    main()
