"""Tiny random-weight checkpoints, and the `LLM` arguments that each needs."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from tests.engine.answers import VOCABULARY_SIZE
from tests.engine.process import CPU_BUILD, NEWEST, NEWEST_FOLDERS, Process

HIDDEN_SIZE = 128
SLIDING_WINDOW = 64
IMAGE_TOKENS = 64
LORA_OPTIONS = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}

_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    # With the usual 0.02 attention is nearly uniform, and wrong KV hardly moves the log-probabilities.
    "initializer_range": 0.12,
}
_ATTENTION = {
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_MAMBA2 = {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 32}
_DEEPSEEK_V2 = {
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "first_k_dense_replace": _COMMON["num_hidden_layers"],
    "q_lora_rank": None,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    # The CPU kernel is compiled for these two sizes only.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
_BERT = {"intermediate_size": 128, "num_attention_heads": 4, "max_position_embeddings": 512}
_RECURRENT_OPTIONS = {"enable_prefix_caching": True}

# model_type: (its transformers config, its LLM arguments)
ARCHITECTURES = {
    "llama": (_ATTENTION, {"block_size": 32}),
    "gemma2": (
        {**_ATTENTION, "sliding_window": SLIDING_WINDOW, "query_pre_attn_scalar": 32, "tie_word_embeddings": True},
        {"block_size": 32},
    ),
    "qwen3_next": ({**_ATTENTION, **_QWEN3_NEXT}, {**_RECURRENT_OPTIONS, "dtype": "bfloat16"}),
    # The CPU kernel cannot store a state from the middle of a step, so a step takes one block at most.
    "mamba2": (_MAMBA2, {**_RECURRENT_OPTIONS, "block_size": 32, "max_num_batched_tokens": 32}),
    # On a processor with AMX, vLLM would choose another backend, which can use a cached prefix.
    "deepseek_v2": (_DEEPSEEK_V2, {"attention_backend": "CPU_MLA"}),
    "mixtral": ({**_ATTENTION, "num_local_experts": 2, "num_experts_per_tok": 1}, {"block_size": 32}),
    "bert": (_BERT, {"max_model_len": _BERT["max_position_embeddings"]}),
}


@dataclass(frozen=True)
class Model:
    path: Path | str
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Lora:
    path: Path
    name: str = "adapter"
    id: int = 1
    load_inplace: bool = False


def make_model(folder, architecture="llama", seed=0, auto_class="AutoModelForCausalLM", **config):
    """Writes a checkpoint with a byte-level tokenizer. The same arguments give the same bytes."""
    base_config, options = ARCHITECTURES[architecture]
    with Process(release=_writer_release()) as process:
        process.run(_write_model, Path(folder), architecture, seed, auto_class, {**_COMMON, **base_config, **config})
    # An engine clears all of its KV cache when it starts.
    return Model(Path(folder), {"kv_cache_memory_bytes": 16 << 20, **options})


def make_lora(folder, seed=0, num_layers=_COMMON["num_hidden_layers"]):
    """Writes an adapter that changes the tiny Llama's keys and values. Its engine needs LORA_OPTIONS."""
    with Process(release=_writer_release()) as process:
        process.run(_write_lora, Path(folder), seed, num_layers)
    return Lora(Path(folder))


def make_eagle(folder, seed=0):
    """Writes an EAGLE drafter for the tiny Llama, and returns the `speculative_config` that uses it."""
    make_model(folder, seed=seed, num_hidden_layers=1)
    with Process(release=_writer_release()) as process:
        process.run(_turn_into_eagle, Path(folder))
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}


def make_idefics(folder):
    """Writes a model that turns `<image>` in a prompt's text into IMAGE_TOKENS tokens and three marks."""
    with Process(release=_writer_release()) as process:
        process.run(_write_idefics, Path(folder))
    return Model(Path(folder), {"block_size": 32, "limit_mm_per_prompt": {"image": 1}})


def make_qwen2_vl(folder):
    """Writes a model that takes images or their embeddings. Its engine needs `prepare=spare_qwen2_vl_torchvision`."""
    with Process(release=_writer_release()) as process:
        process.run(spare_qwen2_vl_torchvision)
        process.run(_write_qwen2_vl, Path(folder))
    return Model(Path(folder), {"block_size": 32, "limit_mm_per_prompt": {"image": 1, "video": 0}})


def spare_qwen2_vl_torchvision():
    """Lets this process run Qwen2-VL without torchvision: Pillow prepares the images, and nothing prepares videos."""
    from transformers.models.qwen2_vl import Qwen2VLProcessor, image_processing_pil_qwen2_vl
    from transformers.processing_utils import VideosKwargs

    sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = image_processing_pil_qwen2_vl
    Qwen2VLProcessor.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
    # vLLM asks for the video processor's settings, even if it allows no video.
    size = {"shortest_edge": 28 * 28, "longest_edge": IMAGE_TOKENS * 28 * 28}
    Qwen2VLProcessor.video_processor = SimpleNamespace(valid_kwargs=VideosKwargs, do_resize=True, size=size)


def _writer_release():
    """Any release can write a checkpoint, so use the one whose process the tests have started anyway."""
    return NEWEST if all(map(Path.exists, NEWEST_FOLDERS)) else CPU_BUILD


def _write_qwen2_vl(folder):
    import torch
    import transformers
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    _write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    marks = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    # A token stands for four patches of 14 by 14 pixels, so every square image becomes IMAGE_TOKENS tokens.
    num_pixels = IMAGE_TOKENS * 28 * 28
    Qwen2VLImageProcessorPil(size={"shortest_edge": num_pixels, "longest_edge": num_pixels}).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": HIDDEN_SIZE},
        text_config={**_COMMON, **_ATTENTION, "vocab_size": len(tokenizer), "rope_parameters": rope},
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)


def _turn_into_eagle(folder):
    import torch
    from safetensors.torch import load, save_file

    file = folder / "model.safetensors"
    tensors = {name.removeprefix("model."): each for name, each in load(file.read_bytes()).items() if "layers" in name}
    del tensors["layers.0.input_layernorm.weight"]
    save_file({**tensors, "fc.weight": 0.1 * torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE)}, file)


def _write_idefics(folder):
    import torch
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    _write_tokenizer(folder)
    side = {"longest_edge": 4 * int(IMAGE_TOKENS**0.5)}
    images = Idefics3ImageProcessorPil(size=side, max_image_size=side, do_image_splitting=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=IMAGE_TOKENS)
    processor.save_pretrained(folder)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config={"image_size": side["longest_edge"], "patch_size": 4, **vision},
        text_config={"model_type": "llama", **_COMMON, **_ATTENTION, "vocab_size": len(tokenizer)},
        image_token_id=processor.image_token_id,
        scale_factor=1,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)


def _write_model(folder, architecture, seed, auto_class, config):
    import torch
    import transformers

    torch.manual_seed(seed)
    model = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(architecture, **config))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A recurrent state that fades within a few tokens could be wrong without any effect.
            parameter.data.fill_(-6)
    model.save_pretrained(folder)
    _write_tokenizer(folder)


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{index}>" for index in range(len(pieces), VOCABULARY_SIZE)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    chat_template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template).save_pretrained(folder)


def _write_lora(folder, seed, num_layers):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    rank, targets = LORA_OPTIONS["max_lora_rank"], ["k_proj", "v_proj"]
    width = _ATTENTION["num_key_value_heads"] * _ATTENTION["head_dim"]
    tensors = {}
    for layer in range(num_layers):
        for target in targets:
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{target}"
            tensors[f"{prefix}.lora_A.weight"] = 0.2 * torch.randn(rank, HIDDEN_SIZE)
            tensors[f"{prefix}.lora_B.weight"] = 0.2 * torch.randn(width, rank)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
