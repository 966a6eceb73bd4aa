"""`decoder`, against the logits of transformers."""

import json

import jax
import numpy as np
import pytest

import jaxq

pytestmark = [pytest.mark.transformers, pytest.mark.unoptimized]

TINY = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
GPT2 = {"vocab_size": 96, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 64}
WIDE, WINDOW = TINY | {"head_dim": 16}, {"sliding_window": 5}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 16}
GEMMA3 = WIDE | WINDOW | {"sliding_window_pattern": 3, "query_pre_attn_scalar": 24}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
# As they are published, which is not how transformers 5 saves them.
CONFIGS = [
    ("llama", TINY | {"attention_bias": True, "mlp_bias": True, "rope_theta": 100}),
    ("llama", WIDE | {"rope_scaling": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}),
    ("llama", TINY | {"rope_scaling": {"type": "linear", "factor": 3.0}, "hidden_act": "relu"}),
    ("llama", TINY | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("mistral", TINY | WINDOW),
    ("mistral", WIDE | {"sliding_window": None}),
    ("qwen2", TINY | WINDOW | {"max_window_layers": 1}),
    ("qwen2", TINY | WINDOW | {"max_window_layers": 1, "use_sliding_window": True}),
    ("qwen3", WIDE | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    ("gemma", WIDE | {"hidden_act": "gelu"}),
    ("gemma2", WIDE | WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    ("gemma3_text", GEMMA3),
    ("gemma3", {"text_config": GEMMA3, "vision_config": VISION}),
    ("gpt2", GPT2),
    ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
]


@pytest.mark.parametrize(("family", "settings"), CONFIGS)
def test_logits(family, settings, tmp_path):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    published = settings | {"model_type": family}
    (tmp_path / "config.json").write_text(json.dumps(published))
    config = transformers.AutoConfig.from_pretrained(tmp_path, attn_implementation="eager")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = np.random.default_rng(0).integers(3, 96, (2, 40))
    with torch.no_grad():
        for x in model.parameters():
            x += torch.randn_like(x) / 4
        expected = model(torch.tensor(tokens)).logits.numpy()
    model.save_pretrained(tmp_path)
    for fn in map(jaxq.decoder, (published, tmp_path)):
        logits = jax.jit(fn)(jaxq.load(tmp_path), tokens)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * abs(expected).max())
