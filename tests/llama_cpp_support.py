"""What a GGUF predicts in llama.cpp."""

import subprocess

import numpy as np


def log_probabilities(path, text, window):
    """Each window's tokens, and its predictions from the middle on, but for the last.

    They are read from a file, since llama.cpp may exit before it has flushed its log.
    """
    options = f"-f {text} -c {window} -b {window} -t 1 --kl-divergence-base scores"
    done = subprocess.run(f"llama-perplexity -m {path} {options}".split(), capture_output=True)
    assert done.returncode == 0, done.stderr
    _, vocabulary, count = np.fromfile("scores", "i4", 3, offset=8)
    tokens = np.fromfile("scores", "i4", count * window, offset=20)
    # Each row has a scale, a minimum, and an even number of codes.
    row = [
        ("scale", "f4", (1,)),
        ("least", "f4", (1,)),
        ("codes", "u2", vocabulary + vocabulary % 2),
    ]
    rows = np.fromfile("scores", np.dtype(row), offset=20 + tokens.nbytes).reshape(count, -1)
    return tokens.reshape(count, -1), rows["scale"] * rows["codes"][..., :vocabulary] + rows[
        "least"
    ]
