"""Small vision models with random weights, and the answers that transformers gives."""

import base64
import inspect
import io
import json
import random

from testbed.models import NEW_TOKENS, VOCABULARY, Model
from testbed.setup.cache import CHECKOUT, VLLM_VERSION, cached

_SPECIAL = "<pad> <s> </s> <|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|>"
_TEMPLATE = (
    "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'text' %}{{ c.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}{% endfor %}"
)
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PIXELS = 112
_QUESTION = "What terms and conditions does this work show?"


def _picture(seed):
    from PIL import Image

    pixels = random.Random(seed).randbytes(3 * _PIXELS**2)
    return Image.frombytes("RGB", (_PIXELS, _PIXELS), pixels)


def messages(seed):
    """A chat about one of the pictures."""
    _picture(seed).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    return [{"role": "user", "content": [image, {"type": "text", "text": _QUESTION}]}]


def _llava(hf, tokenizer):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    tower |= {"num_hidden_layers": 2, "image_size": _PIXELS, "patch_size": 14}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**tower),
        text_config=hf.LlamaConfig(**_TEXT),
        image_token_index=3,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": _PIXELS}, crop_size=_PIXELS)
    return hf.LlavaForConditionalGeneration(config), hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token="<|image_pad|>",
        chat_template=_TEMPLATE,
    )


def _qwen2_vl(hf, tokenizer):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    config = hf.Qwen2VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 1, "hidden_size": 256},
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )
    size = {"shortest_edge": 56**2, "longest_edge": _PIXELS**2}
    return hf.Qwen2VLForConditionalGeneration(config), hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(size=size),
        tokenizer,
        hf.Qwen2VLVideoProcessor(size=size),
        chat_template=_TEMPLATE,
    )


_KINDS = {"llava": _llava, "qwen2-vl": _qwen2_vl}


def generated(kind):
    """Its cases are, for the pictures 0 and 1, the logprobs of the greedy answer."""

    def build(folder):
        import torch
        import transformers as hf
        from safetensors.torch import load_file, save_file
        from tokenizers import ByteLevelBPETokenizer

        bpe, special = ByteLevelBPETokenizer(), _SPECIAL.split()
        lines = (CHECKOUT / "LICENSE").read_text().split("\n")
        bpe.train_from_iterator(lines, VOCABULARY, 1, False, special)
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=bpe._tokenizer,
            chat_template=_TEMPLATE,
            **dict(zip(["pad_token", "bos_token", "eos_token"], special)),
        )
        torch.manual_seed(0)
        model, processor = _KINDS[kind](hf, tokenizer)
        model.lm_head.weight.data[: len(special)] = 0
        model.eval().save_pretrained(folder)
        processor.save_pretrained(folder)
        # vLLM reads LLaVA's tower by the names that the published checkpoints have.
        weights = load_file(file := folder / "model.safetensors")
        tower = "vision_tower.", "vision_tower.vision_model."
        save_file({k.replace(*tower): v.clone() for k, v in weights.items()}, file)
        text, cases = tokenizer.apply_chat_template(messages(0), tokenize=False), []
        for seed in 0, 1:
            answer = model.generate(
                **processor(text=text, images=_picture(seed), return_tensors="pt"),
                max_new_tokens=NEW_TOKENS,
                output_logits=True,
                return_dict_in_generate=True,
            )
            cases.append([step.log_softmax(-1).max().item() for step in answer.logits])
        (folder / "cases.json").write_text(json.dumps(cases))

    inputs = [inspect.getsource(inspect.getmodule(build)), VLLM_VERSION]
    folder = cached(f"model-{kind}", inputs, build)
    return Model(folder, json.loads((folder / "cases.json").read_text()))
