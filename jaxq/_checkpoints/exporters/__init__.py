"""Whole models for other runtimes: a tree's weights, with the rest taken from a base model."""
