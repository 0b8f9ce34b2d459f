"""transformers' fp32 logprobs for a log with pictures. It shares no code with the towers or processors."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil


class VisionOracle:
    """Row i of a result has the logprobs of the token after position i."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        self.config = self.model.config
        self.family = next((one for one in ("qwen", "gemma") if one in self.config.model_type), "smolvlm")

    def logprobs(self, tokens, spans=(), pixels=None):
        """For `MediaSpan`s and their `Pixels`. A span of two frames is a video's."""
        kinds, arrays = np.zeros(len(tokens), int), []
        for span in spans:
            kinds[span.start : span.end] = span.frames
            arrays.append(
                np.frombuffer(pixels[span.digest], np.uint8).reshape(-1, span.height, span.width, 3)
            )
        return self._run(tokens, kinds, getattr(self, f"_{self.family}_inputs")(arrays) if spans else {})

    @torch.no_grad()
    def encodings(self, pixels):
        """The tower's outputs for one span."""
        inputs = getattr(self, f"_{self.family}_inputs")([pixels])
        found = self.model.model.get_image_features(*inputs.values(), return_dict=True)
        return [one[0] for one in (found.pooler_output, *getattr(found, "deepstack_features", ()))]

    def chat(self, messages, output=(), **processor_kwargs):
        """Return the prompt's tokens, and the logprobs of those and `output`, by transformers' processors.

        A picture is the part {"type": "image", "image": a PIL image}.
        """
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        parts = [part for one in messages if isinstance(one["content"], list) for part in one["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        if self.family == "smolvlm":
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
            inputs = processor(text=text, images=[pictures], return_tensors="pt", **processor_kwargs)
            prompt = inputs["input_ids"][0].tolist()
            inputs = {name: one for name, one in inputs.items() if name.startswith("pixel")}
        else:
            inputs = dict(self._processor()(pictures, return_tensors="pt", **processor_kwargs))
            prompt = self._expanded(tokenizer.encode(text, add_special_tokens=False), inputs)
        kinds = [int(token == self.config.image_token_id) for token in prompt] + [0] * len(output)
        return prompt, self._run([*prompt, *output], np.array(kinds), inputs)

    def _expanded(self, tokens, inputs):
        """Qwen's and Gemma's whole processors need torchvision, so the placeholders are repeated here."""
        config, pad = self.config, self.config.image_token_id
        if self.family == "qwen":
            counts = inputs["image_grid_thw"].prod(1) // config.vision_config.spatial_merge_size**2
            runs = ([pad] * int(count) for count in counts)
        else:
            counts = inputs.pop("num_soft_tokens_per_image")
            runs = ([config.boi_token_id, *[pad] * int(count), config.eoi_token_id] for count in counts)
        return [one for token in tokens for one in (next(runs) if token == pad else [token])]

    @torch.no_grad()
    def _run(self, tokens, kinds, inputs):
        """A pad token outside a span is text, so the model is given two other ids for those inside."""
        config, tokens, kinds = self.config, torch.tensor([tokens]), torch.tensor(kinds)[None]
        kept = {key: getattr(config, key, None) for key in ("image_token_id", "video_token_id")}
        unused = (token for token in range(3, 10**6) if token not in tokens)
        for kind, key in enumerate(kept, 1):
            setattr(config, key, pad := next(unused))
            tokens = tokens.masked_fill(kinds == kind, pad)
        try:
            types = {} if self.family == "smolvlm" else {"mm_token_type_ids": kinds}
            return self.model(tokens, **inputs, **types, use_cache=False).logits[0].log_softmax(1)
        finally:
            config.update(kept)

    def _processor(self):
        if self.family == "qwen":
            return Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        settings = json.loads((self.folder / "processor_config.json").read_text())["image_processor"]
        return Gemma4ImageProcessorPil(**settings)

    def _smolvlm_inputs(self, arrays):
        return {"pixel_values": torch.tensor(np.concatenate(arrays)).permute(0, 3, 1, 2)[None] / 127.5 - 1}

    def _gemma_inputs(self, arrays):
        pictures = [Image.fromarray(array[0]) for array in arrays]
        inputs = self._processor()(pictures, do_resize=False, return_tensors="pt")
        return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}

    def _qwen_inputs(self, arrays):
        """Each frame is cut as a still picture, and then gives the patches one of their two times."""
        processor, found = self._processor(), {}
        for array in arrays:
            cut = processor([*map(Image.fromarray, array)], do_resize=False, return_tensors="pt")
            patches = cut["pixel_values"].view(len(array), -1, 3, 2, processor.patch_size**2)
            patches = torch.stack([patches[0, :, :, 0], patches[-1, :, :, 1]], 2).flatten(1)
            is_video = len(array) > 1
            found.setdefault("pixel_values_videos" if is_video else "pixel_values", []).append(patches)
            grids = found.setdefault("video_grid_thw" if is_video else "image_grid_thw", [])
            grids.append(cut["image_grid_thw"][:1])
        return {name: torch.cat(parts) for name, parts in found.items()}
