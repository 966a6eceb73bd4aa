"""The same work in llm-compressor, which needs PyTorch and so is in no extra."""

from unittest import mock

import jax.numpy as jnp
import llama_model
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from transformers import AutoModelForCausalLM


# AWQ pins memory for an accelerator even if there is none.
@mock.patch("llmcompressor.pipelines.cache.IntermediatesCache.pin_memory", lambda *_: None)
def llm_compressor_floats(method, group, batches):
    """SmolLM2's variables in symmetric int4, with scales searched by importance, as floats."""
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=group, observer="imatrix_mse")
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    options = {"config_groups": {"all": scheme}, "ignore": ["lm_head"]}
    recipe = [GPTQModifier(**options) if "gptq" in method else QuantizationModifier(**options)]
    model = AutoModelForCausalLM.from_pretrained(llama_model.REPOSITORY, dtype=torch.float32)
    oneshot(
        model=model,
        dataset=torch.utils.data.DataLoader(
            [{"input_ids": torch.tensor(x).long()} for x in batches]
        ),
        recipe=[AWQModifier()] * ("awq" in method) + recipe,
        num_calibration_samples=len(batches),
    )
    tensors = {}
    for name, module in model.model.named_modules(prefix="model"):
        if (weight := getattr(module, "weight", None)) is None:
            continue
        if hasattr(module, "weight_scale"):
            weight = fake_quantize(weight, module.weight_scale, None, args)
        tensors[f"{name}.weight"] = jnp.asarray(weight.detach().numpy())
    return llama_model.variables_from_tensors(tensors)
