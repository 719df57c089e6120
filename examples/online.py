"""Online learning: a linear model tracks a data stream whose true slopes change halfway."""

import numpy as np

import talweg


def generate_batches():
    """Yield 1,000 batches, each generated on demand and used once."""
    rng = np.random.default_rng(0)
    for slopes in ([2.0, -1.0], [-3.0, 0.5]):
        for _ in range(500):
            X = rng.normal(size=(8, 2))
            yield X, X @ slopes + 0.1 * rng.normal(size=8)


def compute_loss_and_gradient(w, X, y):
    residual = X @ w - y
    return (residual**2).mean() / 2, X.T @ residual / len(y)


def print_slopes(step):
    if step.nit % 250 == 0:
        print(f"step {step.nit:4}: slopes {step.x[0]:+.1f} {step.x[1]:+.1f}")


def main():
    # lr is constant, so that the model can adapt when the data distribution changes.
    result = talweg.minimize(
        compute_loss_and_gradient, [0, 0], "momentum", data=generate_batches(), lr=0.01, callback=print_slopes
    )
    print(result.message)


if __name__ == "__main__":
    main()
