"""One of two processes that quantize, save, load and run a tensor-parallel model together."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import normal

import jaxq


def model(params, x):
    return jax.nn.relu(x @ params["up"]["kernel"]) @ params["down"]["kernel"]


def main(address, process, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = Mesh(jax.devices(), "model")

    def spread(x, *spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)

    floats = {"up": {"kernel": normal(32, 128)}, "down": {"kernel": normal(128, 8, seed=1)}}
    params = {
        "up": {"kernel": spread(floats["up"]["kernel"], None, "model")},
        "down": {"kernel": spread(floats["down"]["kernel"], "model", None)},
        "step": spread(np.array(7, np.int32)),
    }
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    quantized, x = jaxq.quantize_tree(params, "int4-g32"), normal(4, 32, seed=2)
    weights = jax.device_get(jaxq.dequantize(jaxq.quantize_tree(floats, "int4-g32")))
    expected = np.maximum(x @ weights["up"]["kernel"], 0) @ weights["down"]["kernel"]
    apply = jax.jit(jaxq.with_qarrays(model), out_shardings=NamedSharding(mesh, P()))

    for to in ("safetensors", "orbax", "msgpack"):
        with pytest.raises(OSError, match="create the folder"):  # in both, and neither hangs
            jaxq.save(f"{folder}/missing/{to}", quantized, to=to)
        jaxq.save(f"{folder}/{to}", quantized, to=to)
        loaded = jaxq.load(f"{folder}/{to}", like=like)
        codes = jax.tree.leaves(loaded["down"])[0]
        assert [shard.data.shape for shard in codes.addressable_shards] == [(16, 8)] * 2
        np.testing.assert_allclose(apply(loaded, spread(x)), expected, rtol=0, atol=1e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])
