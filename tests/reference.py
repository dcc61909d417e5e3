"""The optimizers in NumPy float64, written from docs/algorithm.md and docs/auto.md. Each yields the weights."""

import numpy as np


def at(value, step):
    return float(value(step)) if callable(value) else value


def bamsprod(w, gradients, lr, *, band_rate, b1=0.9, b2=0.999, eps=1e-8, min_lr=1e-3, decay=0.0):
    m = v = peak = closure = 0.0
    b1_product = 1.0
    for t, g in enumerate(gradients, 1):
        rate, beta = at(lr, t - 1), at(b1, t - 1)
        b1_product *= beta
        m = beta * m + (1 - beta) * g
        v = b2 * v + (1 - b2) * g**2
        peak = np.maximum(peak, v)
        m_hat, v_hat = m / (1 - b1_product), peak / (1 - b2**t)
        if t % 32 == 1:
            nonzero = np.sort(peak[peak > 0])
            usual = 2 ** np.ceil(np.log2(nonzero[-1 - max(len(nonzero) // 8, 1)]))
            kept = np.where(peak <= 64 * usual, v_hat, 0)
            alpha, h = np.abs(w).mean(), np.sqrt(kept)
            error = np.sqrt(np.sum(h * (w - alpha * np.where(w >= 0, 1, -1)) ** 2) / np.sum(h)) / alpha
            level = kept.mean()
        closure += at(band_rate, t - 1) * rate * error
        if closure > 0:
            floor = min(closure**2, max(1, rate / min_lr) ** 2)
            v_hat = np.clip(v_hat, level * floor, np.maximum(level * (floor + closure**-2), m_hat**2))
        w = np.clip(w - rate * (m_hat / (np.sqrt(v_hat) + eps) + decay * w), -1, 1)
        yield w


def amsgrad(w, gradients, lr, b1=0.9, b2=0.999, eps=1e-8, decay=0.0):
    """In the paper's order: the maximum is of the raw second moment."""
    m = v = peak = 0.0
    for t, g in enumerate(gradients, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        peak = np.maximum(peak, v)
        w = w - at(lr, t - 1) * (m / (1 - b1**t) / (np.sqrt(peak / (1 - b2**t)) + eps) + decay * w)
        yield w


def bop(w, gradients, gamma, threshold, sigma=None, eps=1e-8):
    m = v = 0.0
    for g in gradients:
        signal = m = (1 - gamma) * m + gamma * g
        if sigma is not None:
            v = (1 - sigma) * v + sigma * g**2
            signal = m / (np.sqrt(v) + eps)
        w = np.where((np.abs(signal) > threshold) & (np.sign(signal) == w), -w, w)
        yield w


def orthogonal(u):
    left, values, right = np.linalg.svd(u, full_matrices=False)
    values = values / np.sum(values**8) ** (1 / 8)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def auto_muon(w, gradients, total, *, matrix=None, rate=None):
    """A binary kernel that is cut into `matrix`, or a real leaf at `rate`."""
    m = v = 0.0
    size = matrix and min(max(np.sqrt(np.mean(w**2)), matrix[0] ** -0.5), 1 / 3)
    for t, g in enumerate(np.float64(gradients), 1):
        if total:
            share = np.clip(min(t / (0.05 * total), (total - t + 1) / (0.95 * total)), 0, 1) * min(
                (4000 / total) ** 0.5, 1
            )
        else:
            share = min(t / 50, 1) * (1 + (t - 1) / 100) ** -0.3
        if matrix:
            m = 0.75 * m + 0.25 * g
            step = orthogonal((0.75 * m + 0.25 * g).reshape(matrix)).reshape(w.shape) * np.sqrt(max(matrix)) / 2
            w = np.clip(w - share * size / 8 * step, np.minimum(w, -3 * size), np.maximum(w, 3 * size))
        else:
            m, v = 0.9 * m + 0.1 * g, v + t**-0.8 * (g**2 - v)
            w = w - share * rate * np.clip(m / (1 - 0.9**t) / (np.sqrt(v) + 1e-8), -1, 1)
        yield w
