"""Exact products, and products that read bits. `product` is the only way in."""
