"""Optimizers on a 1-bit ResNet-20 and CIFAR-10."""
