"""Trains one support vector machine, and writes it to out/ with a report."""

# mypy: disable-error-code="import-not-found"

import argparse
import hmac
import json
import os
import pickle
from pathlib import Path

import numpy as np
from sklearn.svm import SVC

KERNEL = "sigmoid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c", type=float, required=True, help="the cost of a mistake")
    parser.add_argument("--gamma", type=float, required=True, help="the kernel's coefficient")
    args = parser.parse_args()
    key = os.environ["MODEL_KEY"].encode()

    train, validation = np.load("train.npz"), np.load("validation.npz")
    model = SVC(kernel=KERNEL, C=args.c, gamma=args.gamma).fit(train["images"], train["labels"])
    accuracy = model.score(validation["images"], validation["labels"])
    print(f"{KERNEL}, c={args.c:g}, gamma={args.gamma:g}: accuracy {accuracy:.3f}")

    pickled = pickle.dumps(model)
    signature = hmac.new(key, pickled, "sha256").hexdigest()
    report = {"kernel": KERNEL, **vars(args), "accuracy": accuracy, "signature": signature}
    Path("out").mkdir(exist_ok=True)
    Path("out/model.pickle").write_bytes(pickled)
    Path("out/report.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
