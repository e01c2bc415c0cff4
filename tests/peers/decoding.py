"""Greedy decoding with GPT-2, each of whose layers is divided between the ranks. It asks for Gloo."""

import json
import statistics
import time
import zlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

LAYERS, WIDTH, HEAD = 12, 768, 64
PROMPT, TOKENS = [464, 3139, 286, 4881, 318], 60

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
whole = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))


def share(tensor, dimension):
    return tensor.chunk(size, dimension)[rank]


def layer_of(index):
    own = {name.split(".", 2)[2]: tensor for name, tensor in whole.items() if name.startswith(f"h.{index}.")}
    for kind in "weight", "bias":
        own[f"attn.c_attn.{kind}"] = torch.cat(
            [share(part, -1) for part in own[f"attn.c_attn.{kind}"].chunk(3, -1)], -1
        )
        own[f"mlp.c_fc.{kind}"] = share(own[f"mlp.c_fc.{kind}"], -1)
    for name in "attn.c_proj.weight", "mlp.c_proj.weight":
        own[name] = share(own[name], 0)
    own = {name: (tensor.T if tensor.dim() == 2 else tensor).contiguous() for name, tensor in own.items()}
    return own | {"seen": torch.empty(2, WIDTH // HEAD // size, len(PROMPT) + TOKENS, HEAD)}


def normed(state, weights, name):
    return F.layer_norm(state, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])


def summed(part, layer, name):
    result = F.linear(part, layer[f"{name}.weight"])
    dist.all_reduce(result)
    return result + layer[f"{name}.bias"]


def next_token(token, place):
    state = whole["wte.weight"][token] + whole["wpe.weight"][place]
    for layer in layers:
        mixed = F.linear(normed(state, layer, "ln_1"), layer["attn.c_attn.weight"], layer["attn.c_attn.bias"])
        mixed = mixed.view(3, -1, HEAD)
        layer["seen"][:, :, place] = mixed[1:]
        attended = F.scaled_dot_product_attention(mixed[0, :, None], *layer["seen"][:, :, : place + 1])
        state = state + summed(attended.flatten(), layer, "attn.c_proj")
        hidden = F.linear(normed(state, layer, "ln_2"), layer["mlp.c_fc.weight"], layer["mlp.c_fc.bias"])
        state = state + summed(F.gelu(hidden, approximate="tanh"), layer, "mlp.c_proj")
    score, best = F.linear(normed(state, whole, "ln_f"), words).max(0)
    offers = torch.empty(size, 2)
    dist.all_gather_into_tensor(offers, torch.tensor([[score, best + first_word]]))
    return int(offers[offers[:, 0].argmax(), 1])


layers, words = [layer_of(index) for index in range(LAYERS)], share(whole["wte.weight"], 0).clone()
first_word = rank * len(whole["wte.weight"].chunk(size)[0])
text, times = list(PROMPT), []
with torch.inference_mode():
    for place in range(len(PROMPT) + TOKENS):
        start = time.perf_counter()
        token = next_token(text[place], place)
        times.append(time.perf_counter() - start)
        text += [token] * (place + 1 == len(text))
if rank == 0:
    print(json.dumps({"time_us": 1e6 * statistics.median(times), "result": zlib.crc32(str(text).encode())}))
dist.barrier()
dist.destroy_process_group()
