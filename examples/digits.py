"""Softmax regression on handwritten digits, by batch, mini-batch and stochastic descent.

The gradient is computed analytically. scikit-learn is needed only for the dataset.
"""

import numpy as np
from sklearn.datasets import load_digits

import talweg
from talweg import schedules


def compute_loss_and_gradient(model, images, labels):
    """Return the mean cross-entropy of a batch, and its gradient."""
    logits = images @ model["weights"] + model["bias"]
    logits -= logits.max(axis=1, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    label_indices = np.arange(len(labels)), labels
    loss = -log_probabilities[label_indices].mean()
    logit_gradient = np.exp(log_probabilities)
    logit_gradient[label_indices] -= 1
    return loss, {"weights": images.T @ logit_gradient / len(labels), "bias": logit_gradient.mean(axis=0)}


def main():
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    is_held_out = np.arange(len(labels)) % 5 == 0
    train_data = images[~is_held_out], labels[~is_held_out]
    x0 = {"weights": np.zeros((64, 10)), "bias": np.zeros(10)}
    configurations = {  # batch_size and lr
        "batch": (None, 1.0),
        "mini-batch": (50, 1.0),
        "stochastic": (1, schedules.inverse_time(0.2, decay=1e-3)),  # single samples need a decaying lr
    }
    print("after 5 epochs  steps   loss  held-out accuracy")
    for name, (batch_size, lr) in configurations.items():
        result = talweg.minimize(
            compute_loss_and_gradient, x0, "sgd", data=train_data, batch_size=batch_size, max_epochs=5, lr=lr
        )
        predictions = (images[is_held_out] @ result.x["weights"] + result.x["bias"]).argmax(axis=1)
        accuracy = (predictions == labels[is_held_out]).mean()
        print(f"{name:14} {result.nit:6} {result.fun:6.3f}  {accuracy:.1%}")


if __name__ == "__main__":
    main()
