"""Ranks the models that `creel get` has fetched, and copies the best to best.pickle."""

import argparse
import hmac
import json
import os
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder to look through")
    results = parser.parse_args().results
    key = os.environ["MODEL_KEY"].encode()

    found = sorted(results.rglob("report.json"))
    reports = [(path.parent, json.loads(path.read_text())) for path in found]
    if not reports:
        sys.exit(f"there is no report.json in {results}")
    reports.sort(key=lambda it: -it[1]["accuracy"])
    for folder, report in reports[:3]:
        print("{accuracy:.3f}  {kernel}  c={c:g}  gamma={gamma:g} ".format(**report), folder)

    folder, report = reports[0]
    pickled = (folder / "model.pickle").read_bytes()
    # Loading a pickle can run any code, so only one that our own task wrote will do.
    if not hmac.compare_digest(hmac.new(key, pickled, "sha256").hexdigest(), report["signature"]):
        sys.exit(f"the model in {folder} was not signed with this MODEL_KEY")
    Path("best.pickle").write_bytes(pickled)
    print(f"best.pickle is the best of {len(reports)} models")


if __name__ == "__main__":
    main()
