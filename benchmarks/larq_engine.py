"""Times Larq Compute Engine on the shapes of exports.py, on one thread: `python larq_engine.py MODEL BATCH`.

It needs its own environment: Python 3.11, `larq`, `larq-compute-engine` and `tensorflow-cpu==2.15.*`.
"""

import functools
import importlib.metadata
import json
import sys
import timeit

import larq as lq
import numpy as np
from larq_compute_engine import convert_keras_model
from larq_compute_engine.tflite.python.interpreter import Interpreter
from tensorflow import keras

Norm = keras.layers.BatchNormalization


def binary(outputs, size=1, input_quantizer="ste_sign", **options):
    """The engine has a binary convolution but no binary dense layer."""
    quantizers = dict(kernel_quantizer="ste_sign", input_quantizer=input_quantizer)
    return lq.layers.QuantConv2D(outputs, size, use_bias=False, **quantizers, **options)


def residual(x, outputs):
    """It pads with 1, for which the engine is fastest, and leaves out the activations' shifts."""
    stride, shortcut = outputs // x.shape[-1], x
    if stride > 1:
        shortcut = keras.layers.Concatenate()([keras.layers.AvgPool2D(padding="same")(x)] * 2)
    y = Norm()(binary(outputs, 3, strides=stride, padding="same", pad_values=1.0)(x))
    return keras.layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1, 2])(y + shortcut)


name, batch = sys.argv[1], int(sys.argv[2])
if name.startswith("conv"):
    shape, same, width = (batch, 28, 28, 1), dict(padding="same", pad_values=1.0), 48 if name == "conv-48" else 64
    layers = [keras.layers.Conv2D(width, 4, 2, "same", use_bias=False), Norm()]
    layers += [binary(width, 3, **same), keras.layers.MaxPool2D(), Norm(), binary(2 * width, 3, **same), Norm()]
    layers += [binary(256, 7), Norm(), keras.layers.Conv2D(10, 1)]
elif name == "bireal":
    shape = (batch, 28, 28, 1)
    layers = [keras.layers.Conv2D(32, 4, 2, "same", use_bias=False), Norm()]
    layers += [functools.partial(residual, outputs=outputs) for outputs in (32, 64, 64, 128)]
    layers += [keras.layers.GlobalAvgPool2D(), keras.layers.Dense(10)]
else:
    shape = (1, batch, 1, 784)
    layers = [binary(2048, input_quantizer="ste_sign" if name == "mlp-sign" else None), Norm()]
    layers += [binary(2048), Norm(), binary(2048), Norm(), binary(10), Norm()]
inputs = keras.Input(shape[1:], shape[0])
model = keras.Model(inputs, functools.reduce(lambda x, layer: layer(x), layers, inputs))
engine = Interpreter(convert_keras_model(model), 1).interpreter
x, calls = np.random.RandomState(0).normal(size=shape).astype(np.float32), 100 if batch == 1 else 2
assert engine.predict([x])[0].size == 10 * batch
seconds = np.median(timeit.repeat(lambda: engine.predict([x]), number=calls, repeat=7)) / calls
print(json.dumps({"ms": round(1000 * seconds, 4), "version": importlib.metadata.version("larq-compute-engine")}))
