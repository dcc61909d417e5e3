"""The optimizers in NumPy float64, written from docs/algorithm.md and docs/auto.md. Each yields the weights."""

import numpy as np
from ml_dtypes import bfloat16


def at(value, step):
    return float(value(step)) if callable(value) else value


def without_spike(g, m, v, peak, t, b2):
    """The gradient and the moments before step `t`, with a spike in either scaled down."""
    limit, new = max(1 / (1 - b2), 100) ** 0.5, min(np.abs(g).max(), 2.0**48)
    if t == 1 or not new or not (old := np.sqrt(np.max(peak) / (1 - b2 ** (t - 1)))):
        return g, m, v, peak
    target = max((1 - b2 ** (t - 1)) / (1 - b2), 100) ** 0.5
    earlier = target * new / old if t == 2 and old > limit * new else 1
    g = np.clip(g, -(2.0**48), 2.0**48) * (target * old / new if new > limit * old else 1)
    return g, m * earlier, v * earlier**2, peak * earlier**2


def bamsprod(w, gradients, lr, *, band_rate, b1=0.9, b2=0.999, eps=1e-16, min_lr=1e-3, decay=0.0):
    m = v = peak = closure = 0.0
    b1_product = 1.0
    for t, g in enumerate(gradients, 1):
        rate, beta = at(lr, t - 1), at(b1, t - 1)
        b1_product *= beta
        g, m, v, peak = without_spike(g, m, v, peak, t, b2)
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


def real_rate(w, first_step, kernel_rate, vector_rate):
    if w.ndim == 1:
        return vector_rate
    inputs, active = np.clip(1 / w.var(), min(w.shape), len(w)), np.abs(first_step).mean() ** 2 / np.mean(first_step**2)
    rate = max(kernel_rate / inputs, 0.02 * w.std()) / active
    return min(rate, 0.15 * active**0.5, np.clip(w.std(), vector_rate, 0.1))


def blend(u, share):
    if len(u) > u.shape[1]:
        return blend(u.T, share).T
    blocks = np.split(u, next((len(u) // size for size in range(64, 16, -1) if len(u) % size == 0), 1))
    factors = [orthogonal(block) * np.linalg.norm(block) / np.linalg.norm(orthogonal(block)) for block in blocks]
    return ((1 - share) * u + share * np.concatenate(factors)) * min(64 / len(u), 1) ** 0.5


def auto_bamsprod(w, gradients, total, binary, decay):
    w, log_size, m, v, peak, burst = np.float64(w), 0.0, 0.0, 0.0, 0.0, 0.0
    size = min(max(np.sqrt(np.mean(w**2)), (w.size / w.shape[-1]) ** -0.5), 1 / 3)
    rate, box = (
        (0.14 * size, 3 * size) if binary else (real_rate(w, np.sign(gradients[0]) + decay * w, 3, 0.04), np.inf)
    )
    for t, g in enumerate(np.float64(gradients), 1):
        log_size += 10 / (t + 9) * (np.log(np.mean(g**2)) / 2 - log_size)
        g, m, v, peak = without_spike(g / np.exp(log_size), m, v, peak, t, 0.99)
        m, v = 0.8 * m + 0.2 * g, np.float64((0.99 * v + 0.01 * g**2).astype(bfloat16))
        peak = np.maximum(peak, v)
        u = (0.8 * m + 0.2 * g) / (1 - 0.8 ** (t + 1)) / (np.sqrt(peak / (1 - 0.99**t)) + 1e-16)
        if binary:
            burst = 0.98 * burst + 0.02 * np.mean(u**4) / np.mean(u**2)
            share = max(total - t + 1, 0) / total if total else 0.5 + 150 / (299 + t)
            u = blend(u.reshape(-1, w.shape[-1]), share * np.clip((1.4 - burst) / 0.35, 0, 1)).reshape(w.shape)
        if total:
            factor = np.clip(min(t / 0.05, (total - t + 1) / 0.6) / total, 0, 1) * min((4000 / total) ** 0.5, 1)
        else:
            factor = min(t / 50, 1) * (1 + (t - 1) / 300) ** -0.5
        w = np.clip(w - factor * rate * (u + decay * w), np.minimum(w, -box), np.maximum(w, box))
        yield w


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
            u = (0.75 * m + 0.25 * g).reshape(matrix)
            u = u / np.linalg.norm(u, axis=1, keepdims=True) if w.ndim > 2 else u
            step = orthogonal(u).reshape(w.shape) * np.sqrt(max(matrix)) / 2
            w = np.clip(w - share * size / 8 * step, np.minimum(w, -3 * size), np.maximum(w, 3 * size))
        else:
            m, v = 0.9 * m + 0.1 * g, v + t**-0.8 * (g**2 - v)
            w = w - share * rate * np.clip(m / (1 - 0.9**t) / np.sqrt(v), -1, 1)
        yield w
