"""Reference optimizers and test problems, implemented in plain NumPy."""

import numpy as np

CURVATURE = np.array([1.0, 10.0])


def run_adam(x, gradients, lr=0.1, beta1=0.9, beta2=0.999, eps=1e-8):
    """Return the last iterate. The real and imaginary parts of a complex number are separate weights."""
    if np.iscomplexobj(x):
        real = run_adam(np.real(x), [np.real(g) for g in gradients], lr)
        imaginary = run_adam(np.imag(x), [np.imag(g) for g in gradients], lr)
        return real + 1j * imaginary
    x = np.array(x, float)
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = np.array(g, float)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        x = x - lr * m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
    return x


def run_nesterov(compute_gradient, theta, step_count, lr, momentum=0.9):
    """Return every iterate, starting with `theta`. `lr` is a function of the step count."""
    path = [np.array(theta, float)]
    velocity = 0
    for t in range(1, step_count + 1):
        velocity = momentum * velocity - lr(t) * compute_gradient(path[-1] + momentum * velocity)
        path.append(path[-1] + velocity)
    return np.array(path)


def compute_quadratic(x):
    """Return the loss and gradient of a quadratic whose Hessian is diag(CURVATURE)."""
    return CURVATURE @ x**2 / 2, CURVATURE * x


def make_regression_data(row_count=103, noise=0.1):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return X, X @ [1.0, -2.0, 3.0] + noise * rng.normal(size=row_count)


def compute_least_squares(w, X, y):
    """Return half the mean squared error, and its gradient."""
    residual = np.asarray(X @ w - np.asarray(y))
    return residual @ residual / (2 * len(residual)), np.asarray(X.T @ residual) / len(residual)
