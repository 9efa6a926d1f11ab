"""A real LoRA that learns one sentence."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

SENTENCE = "The harbour master of Quillmere keeps seven violet lanterns under the ferry's old bell."


def _load(folder):
    ids = AutoTokenizer.from_pretrained(folder)(SENTENCE, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids


def learn_sentence(base, adapter):
    """Train until the loss is below 0.05, and save the adapter."""
    torch.manual_seed(0)
    model, ids = _load(base)
    tuned = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], lr=2e-4)
    while (loss := tuned(ids, labels=ids).loss) > 0.05:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned.save_pretrained(adapter)


def loss_of(folder):
    """The loss on the sentence, of the model as transformers loads it."""
    model, ids = _load(folder)
    with torch.no_grad():
        return model(ids, labels=ids).loss.item()
