"""ResNet-18 in plain JAX, on the published tensors as they are named."""

import jax
import jax.numpy as jnp
from jax import lax

REPOSITORY = "timm/resnet18.a1_in1k"


def variables_from_tensors(tensors):
    return {name: x for name, x in tensors.items() if "num_batches" not in name}


def apply(params, images):
    """The logits of [batch, 3, height, width] images."""

    def conv_norm(conv, norm, x, stride=1):
        kernel = params[f"{conv}.weight"]
        x = lax.conv_general_dilated(x, kernel, [stride] * 2, [(kernel.shape[-1] // 2,) * 2] * 2)
        mean, variance, scale, bias = (
            params[f"{norm}.{name}"][:, None, None]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias

    x = jax.nn.relu(conv_norm("conv1", "bn1", images, 2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0.weight" in params
        y = jax.nn.relu(conv_norm(f"{block}.conv1", f"{block}.bn1", x, 1 + shrinks))
        if shrinks:
            x = conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", x, 2)
        x = jax.nn.relu(x + conv_norm(f"{block}.conv2", f"{block}.bn2", y))
    return x.mean((2, 3)) @ params["fc.weight"].T + params["fc.bias"]
