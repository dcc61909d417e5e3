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


def beyond_rounding(g, v_hat):
    """The factor that silences rounding error, for a leaf whose largest gradient is the model's median one."""
    return v_hat / (v_hat + (64 * np.finfo(np.float32).eps * np.abs(g).max()) ** 2)


def bamsprod(w, gradients, lr, *, band_rate, b1=0.9, b2=0.999, eps=1e-16, min_lr=1e-3, decay=0.0, float32=True):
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
        m_hat = m_hat * beyond_rounding(g, v_hat) if float32 else m_hat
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
        m_hat, v_hat = m / (1 - b1**t), peak / (1 - b2**t)
        w = w - at(lr, t - 1) * (m_hat * beyond_rounding(g, v_hat) / (np.sqrt(v_hat) + eps) + decay * w)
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
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def blend(u, weight):
    if len(u) > u.shape[1]:
        return blend(u.T, weight).T
    blocks = np.split(u, next((len(u) // size for size in range(32, 8, -1) if len(u) % size == 0), 1))
    factors = [orthogonal(block) * np.linalg.norm(block) / np.linalg.norm(orthogonal(block)) for block in blocks]
    return np.where(u == 0, 0, (1 - weight) * u + weight * np.concatenate(factors))


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def sample(x):
    places = (np.arange(512) * 0.6180339887498949 % 1 * x.size).astype(int) if x.size > 512 else np.arange(512) % x.size
    return x.ravel()[places]


def full_precision_rate(w, u):
    if w.ndim == 1:
        return max(0.04, 0.04 * rms(w))
    inputs, active = np.clip(1 / w.var(), min(w.shape), len(w)), np.mean(np.abs(u) > rms(u) / 8)
    return max(min(2 / inputs / active, np.clip(w.std(), 0.04, 0.1)), 0.04 * rms(w))


class Finder:
    """Called with lists of gradients, weights and steps, it returns the factor for full-precision parameters."""

    def __init__(self):
        self.t, self.f, self.gain, self.total, self.largest, self.sizes = 0, 0.012, 0, 0, 0, []

    def __call__(self, gradients, weights, steps):
        def counted(g):
            entries = sample(g)
            trust = min(np.abs(entries).sum() ** 2 / np.sum(entries**2) / 32, 1) ** 2
            return entries * max(g.size / 512 * trust, min(g.size / 512, 1))

        self.t += 1
        g, x, decay = np.array(list(map(counted, gradients))), np.array(list(map(sample, weights))), 0.995
        norm = np.abs(g).sum()
        if self.t == 1:
            self.origin, self.largest = x, norm
        else:
            allowed = min(norm, 2 * decay * self.largest)
            self.largest = allowed if self.t == 2 else max(allowed, decay * self.largest)
            g *= allowed / norm * (allowed > self.largest / 4)
            self.gain, self.total = decay * self.gain + np.sum(g * (self.origin - x)), decay * self.total + g
            if allowed > self.largest / 4:
                bound = self.gain / (np.mean(self.sizes, 0) @ np.abs(self.total).sum(1))
                self.f = min(max(5.5 * bound, self.f), 1.5 * self.f, 1)
        self.sizes.append([rms(sample(step)) for step in steps])
        return self.f


class Layer:
    """Called with a gradient, the weights, the step and the mixing weight, it returns the longest step."""

    def __init__(self, w, is_binary, decay):
        self.m = self.v = self.peak = self.burst = self.rate = 0.0
        self.decay, self.bound, rows = decay, np.inf, w.size // w.shape[-1]
        self.is_mixed = w.ndim > 1 and (is_binary or 1 / 16 <= rows / w.shape[-1] <= 16)
        if is_binary:
            size = min(max(rms(w), rows**-0.5), 1 / 3)
            self.rate, self.bound = 0.18 * size * min(64 / min(rows, w.shape[-1]), 1) ** 0.5, 2 * size

    def __call__(self, g, w, t, weight):
        g, m, v, peak = without_spike(g, self.m, self.v, self.peak, t, 0.99)
        self.m, self.v = 0.8 * m + 0.2 * g, np.float64((0.99 * v + 0.01 * g**2).astype(bfloat16))
        self.peak = np.float64(np.clip(peak, self.v, 3 * self.v).astype(bfloat16))
        u = (0.8 * self.m + 0.2 * g) / (1 - 0.8 ** (t + 1)) / (np.sqrt(self.peak / (1 - 0.99**t)) + 1e-16)
        if self.is_mixed:
            weight *= np.clip((1.4 - self.burst) / 0.35, 0, 1)
            self.burst = 0.98 * self.burst + 0.02 * np.sum(sample(u) ** 4) / np.sum(sample(u) ** 2)
            u = blend(u.reshape(-1, w.shape[-1]), weight).reshape(w.shape)
        u = u + self.decay * w
        self.rate = self.rate or full_precision_rate(w, u)
        return self.rate * u


def auto_bamsprod(weights, gradients, total, flags, decay):
    """`weights`, `gradients` and `flags` have an entry for each leaf. No gradient may be as small as rounding error."""
    weights, finder = list(map(np.float64, weights)), Finder()
    layers = [Layer(w, flag, decay) for w, flag in zip(weights, flags, strict=True)]
    for t, grads in enumerate(zip(*map(np.float64, gradients), strict=True), 1):
        if total:
            fallen = np.clip((t - 1 - 0.3 * total) / (0.7 * total), 0, 1)
            shape = (1 + np.cos(np.pi * fallen)) / 2 * min((4000 / total) ** 0.5, 1)
        else:
            shape = (1 + (t - 1) / 300) ** -0.5
        steps = [layer(g, w, t, 0.5 + 150 / (299 + t)) for layer, g, w in zip(layers, grads, weights, strict=True)]
        f = finder(grads, weights, steps)
        weights = [
            np.clip(
                w - shape * f * (max(f, 0.25) if flag else 1) * step, np.minimum(w, -x.bound), np.maximum(w, x.bound)
            )
            for w, step, flag, x in zip(weights, steps, flags, layers, strict=True)
        ]
        yield weights
