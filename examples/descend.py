"""One trial of sweep.toml: how many steps gradient descent needs to minimise (x - 3)^2."""

import sys

RATES = [0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.9]


def steps_to_converge(rate: float) -> int:
    x, steps = 0.0, 0
    while abs(x - 3) > 1e-6:
        x -= rate * 2 * (x - 3)
        steps += 1
    return steps


if __name__ == "__main__":
    rate = RATES[int(sys.argv[1])]
    print(f"rate {rate}: {steps_to_converge(rate)} steps")
