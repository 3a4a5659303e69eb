"""Ranks: who does what, how they meet and watch each other, and how tensors pass between them."""
