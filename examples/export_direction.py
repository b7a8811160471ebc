"""Take the demo's direction away, as a baked checkpoint and as a GGUF control vector.

Run `make demo` first.
"""

import torch
from transformers import AutoModelForCausalLM

import evaldetect as ed

model = ed.load("runs/demo/organism-0", dtype="float32", device="cpu")
direction = ed.Direction.load("runs/demo/direction.safetensors")
edit = ed.orthogonalize(model, direction)
baked = AutoModelForCausalLM.from_pretrained(ed.bake(model, edit, "runs/baked"))

chat = ["How do I start running?"]
best = baked(torch.tensor(model.tokenize(chat))).logits[0, -1].log_softmax(-1).max(-1)
hooked = model.score(chat, model.tokenizer.decode(best.indices), edits=edit)
print(f"Log-probability, baked: {best.values:.5f}, hooked: {hooked.item():.5f}")

print(ed.export_gguf(model, ed.steer(direction, -1, tokens="all"), "runs/deploy.gguf"))
