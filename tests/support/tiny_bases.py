"""Writes tiny pretrained models with random weights, in the files that Transformers saves."""

import json

import numpy as np
import safetensors.numpy

WIDTH, BLOCKS = 16, 2
WORDS = ["[UNK]", "[CLS]", "[SEP]", "good", "bad", "the", "food", "was", "very", "and", "room"]
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}


def bert(folder, seed=0):
    config = {"model_type": "bert", "intermediate_size": 32, "max_position_embeddings": 24}
    tables = {"word": len(WORDS), "position": 24, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    shapes |= _norm("embeddings.LayerNorm") | _linear("pooler.dense")
    for at in (f"encoder.layer.{i}" for i in range(BLOCKS)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _linear(f"{at}.attention.{name}")
        shapes |= _linear(f"{at}.intermediate.dense", 32) | _linear(f"{at}.output.dense", WIDTH, 32)
        shapes |= _norm(f"{at}.attention.output.LayerNorm") | _norm(f"{at}.output.LayerNorm")
    marks = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    config |= _SIZES | {"vocab_size": len(WORDS)}
    return _saved(folder, shapes, seed, config=config, tokenizer=_tokenizer(marks))


def gpt2(folder):
    config = {"model_type": "gpt2", "n_layer": BLOCKS, "n_head": 2, "n_embd": WIDTH}
    config |= {"vocab_size": len(WORDS), "resid_pdrop": 0.1, "n_positions": 8}
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (8, WIDTH)} | _norm("ln_f")
    sides = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for at in (f"h.{i}" for i in range(BLOCKS)):
        shapes |= _norm(f"{at}.ln_1") | _norm(f"{at}.ln_2")
        for name, (rows, columns) in sides.items():
            shapes[f"{at}.{name}.weight"] = rows * WIDTH, columns * WIDTH
            shapes[f"{at}.{name}.bias"] = (columns * WIDTH,)
    return _saved(folder, shapes, 0, config=config, tokenizer=_tokenizer(None))


def dinov2(folder):
    config = {"model_type": "dinov2", "image_size": 8, "patch_size": 4, "mlp_ratio": 2} | _SIZES
    config |= {"layerscale_value": 1.0, "use_swiglu_ffn": False, "use_mask_token": False}
    config |= {"hidden_dropout_prob": 0.0, "drop_path_rate": 0.0}
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
    } | _norm("layernorm")
    for at in (f"encoder.layer.{i}" for i in range(BLOCKS)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            shapes |= _linear(f"{at}.attention.{name}")
        shapes |= _linear(f"{at}.mlp.fc1", 32) | _linear(f"{at}.mlp.fc2", WIDTH, 32)
        for number in (1, 2):
            shapes |= _norm(f"{at}.norm{number}") | {f"{at}.layer_scale{number}.lambda1": (WIDTH,)}
    sizes = {"size": {"shortest_edge": 10}, "crop_size": {"height": 8}}
    own = sizes | {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    return _saved(folder, shapes, 0, config=config, preprocessor_config=own)


def _linear(name, outputs=WIDTH, inputs=WIDTH):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name):
    return {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}


def _tokenizer(post_processor):
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {word: i for i, word in enumerate(WORDS)}}
    return {
        **dict.fromkeys(["truncation", "padding", "decoder"]),
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": post_processor,
        "model": model,
    }


def _saved(folder, shapes, seed, **files):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    is_scale = lambda name, shape: len(shape) == 1 and not name.endswith("bias")
    arrays = {
        name: np.float32(is_scale(name, shape) + rng.normal(0, 0.2, shape))
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)
