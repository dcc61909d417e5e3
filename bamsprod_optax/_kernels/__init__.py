"""Exact and packed products, among which `product` chooses, and attention."""
