"""Generates text with a language model whose linear layers and attention run on coopmat.

    python examples/generate.py [--model NAME_OR_FOLDER] [--device D] [--prompt P] [--tokens N]

It needs torch and transformers 5.27 or later. Without a folder it downloads 270 MB. It checks f32
against transformers' own layers, then compares speed and perplexity in bf16 and MXFP4.
"""

import argparse
import copy
import math
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers.masking_utils import sdpa_mask

import coopmat as cm
import coopmat.torch as cmt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On logits of up to about 40. Both sides sum in f32, in different orders, through 30 layers.
LOGIT_BOUND = 1e-3
PROSE = topics["objects"]  # a section of Python's language reference
PROSE_TOKENS = 512


class Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Any) -> Any:
        return cmt.matmul(x, self.weight.T, c=self.bias)


def attend(
    module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **_: Any
) -> tuple[Any, None]:
    """transformers leaves the mask out where it would be plainly causal, or hide nothing."""
    causal = "top_left" if mask is None and q.shape[2] > 1 else False
    return cmt.attention(q, k, v, causal=causal, mask=mask, scale=scaling).transpose(1, 2), None


transformers.AttentionInterface.register("coopmat", attend)
transformers.AttentionMaskInterface.register("coopmat", sdpa_mask)


def on_coopmat(model: Any, format: str | None = None) -> Any:
    """A twin of `model` that shares its weights, or has those of its blocks in `format`."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_attn_implementation("coopmat")
    for name, layer in list(twin.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            # The last layer shares its weight with the embeddings, so quantising it saves nothing.
            if format and layer is not twin.get_output_embeddings():
                twin.set_submodule(name, cmt.QuantizedLinear.from_linear(layer, format))
            else:
                twin.set_submodule(name, Linear(layer))
    return twin


def decode(model: Any, prompt: Any, count: int) -> tuple[list[int], Any, float]:
    """Greedy: the tokens, the logits that chose each, and tokens a second after the first."""
    tokens, logits, times = [], [], []
    given, cache = prompt, None
    for _ in range(count):
        step = model(given, cache=cache, use_cache=True, logits_to_keep=1)
        given, cache = step.logits.argmax(-1), step.cache
        tokens.append(int(given))  # which waits for a GPU
        logits.append(step.logits)
        times.append(time.perf_counter())
    return tokens, torch.cat(logits), (count - 1) / (times[-1] - times[0])


def perplexity(model: Any, text: Any) -> float:
    return math.exp(model(text, labels=text).loss)


def check(theirs: Any, ours: Any, prompt: Any, count: int) -> tuple[list[int], float]:
    """The tokens, and how far any logit is from transformers'. Exits if the two disagree."""
    (expected, reference, _), (tokens, logits, _) = (
        decode(model, prompt, count) for model in (theirs, ours)
    )
    if tokens != expected:
        sys.exit(f"greedy decoding gives {tokens}, but transformers gives {expected}")
    error = float((logits - reference).abs().max())
    if not error <= LOGIT_BOUND:
        sys.exit(f"a logit is {error:.1e} from transformers', and the bound is {LOGIT_BOUND:.0e}")
    return tokens, error


def compare(models: dict[str, Any], prompt: Any, prose: Any, count: int, rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):  # in turns, and the best of each: the first round compiles
        for name, model in models.items():
            speeds[name].append(decode(model, prompt, count)[2])
    print(f"{'':14} tokens/s  perplexity of {prose.shape[1]} tokens of Python's manual")
    for name, model in models.items():
        print(f"{name:14} {max(speeds[name]):8.1f} {perplexity(model, prose):11.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cpu", help="torch's, such as cpu or cuda")
    parser.add_argument("--prompt", default="What is a matrix?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each model")
    options = parser.parse_args()
    if options.tokens < 2 or options.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    transformers.logging.disable_progress_bar()

    def load(dtype: Any) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        return model.to(options.device)

    try:
        model = load(torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as failure:
        sys.exit(f"cannot load {options.model}: {failure}")
    chat = [{"role": "user", "content": options.prompt}]
    prompt, prose = (
        tokenizer(text, return_tensors="pt").input_ids.to(options.device)
        for text in (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False),
            " ".join(PROSE.split()),
        )
    )

    tokens, error = check(model, on_coopmat(model), prompt, options.tokens)
    print(f"> {options.prompt}\n{tokenizer.decode(tokens).partition(tokenizer.eos_token)[0]}\n")
    print(f"In f32, all {len(tokens)} tokens are transformers', and the logits are within", end=" ")
    print(f"{error:.1e} (the bound is {LOGIT_BOUND:.0e}).\n")

    model = load(torch.bfloat16)
    models = {
        "torch bf16": model,
        "coopmat bf16": on_coopmat(model),
        "coopmat MXFP4": on_coopmat(model, "mxfp4"),
    }
    compare(models, prompt, prose[:, :PROSE_TOKENS], options.tokens, options.rounds)


if __name__ == "__main__":
    try:
        with torch.inference_mode():
            main()
    except cm.CoopmatError as error:
        sys.exit(str(error))
