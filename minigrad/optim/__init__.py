"""Optimizers, gradient clipping, and a schedule for the learning rate."""

from minigrad.optim.clipping import clip_grad_norm, clip_grad_value
from minigrad.optim.optimizers import SGD, Adam, AdamW, RMSprop
from minigrad.optim.schedules import warmup_cosine

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "warmup_cosine",
]
