"""PyTorch's side of against_peft.py, which runs it in an environment of its own."""

import json
import pickle
import sys
import time
from pathlib import Path

import peft
import safetensors.torch
import timm
import torch
import transformers
from torch.nn import functional

FEATURE_NORM = 8 * 3**0.5  # That of a head of three classes.


def pooled(model, tokens):
    mask = tokens >= 0
    states = model(input_ids=tokens * mask, attention_mask=mask).last_hidden_state
    return functional.normalize((states * mask[..., None]).sum(1))


def of_text(name, ours):
    """Returns the outputs of PEFT's model from our files, and ours, at the same positions."""
    tokens, wanted = torch.tensor(ours["x"]).long(), torch.tensor(ours["outputs"])
    own = transformers.AutoTokenizer.from_pretrained(name)(ours["texts"])["input_ids"]
    assert own == [row[row >= 0].tolist() for row in tokens], name
    kind = transformers.AutoModel if ours["head"] else transformers.AutoModelForCausalLM
    model = peft.PeftModel.from_pretrained(kind.from_pretrained(name), ours["folder"]).eval()
    if not ours["head"]:
        return model(tokens.clamp(0)).logits[tokens >= 0], wanted[tokens >= 0]
    head = safetensors.torch.load_file(Path(ours["folder"], "head.safetensors"))
    return functional.linear(pooled(model, tokens), **head), wanted


def of_pictures(name, ours):
    x = torch.tensor(ours["x"]).permute(0, 3, 1, 2)
    imagenet = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    mean, deviation = (torch.tensor(each)[:, None, None] for each in imagenet)
    x = (x - mean) / deviation
    if name.startswith("timm/"):
        features = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()(x)
    else:
        features = transformers.AutoModel.from_pretrained(name)(x).pooler_output
    kernel, bias = map(torch.tensor, ours["head"])
    found = FEATURE_NORM * functional.normalize(features) @ kernel + bias
    return found, torch.tensor(ours["outputs"])


@torch.no_grad()
def outputs(given):
    errors = {}
    for name, ours in given.items():
        found, wanted = (of_text if ours["x"].ndim == 2 else of_pictures)(name, ours)
        errors[name] = float((found - wanted).abs().max() / found.abs().max())
    return errors


def rounds(given):
    """Returns the seconds of a round of FedAvg. As ours, it has no dropout and little padding."""
    base = transformers.AutoModel.from_pretrained(given["name"])
    model = peft.get_peft_model(base, peft.LoraConfig(r=8)).eval()
    head = torch.nn.Linear(base.config.hidden_size, 3)
    weights = [each for each in (*model.parameters(), *head.parameters()) if each.requires_grad]
    optimizer = torch.optim.SGD(weights, 0.01)

    def train(cohort):
        start, total = torch.nn.utils.parameters_to_vector(weights).detach(), 0
        for x, y in cohort:
            torch.nn.utils.vector_to_parameters(start.clone(), weights)
            for tokens, labels in zip(
                *(torch.tensor(a).long().split(given["batch"]) for a in (x, y))
            ):
                tokens = tokens[:, : (tokens >= 0).sum(1).max()]
                optimizer.zero_grad()
                logits = head(FEATURE_NORM * pooled(model, tokens))
                functional.cross_entropy(logits, labels).backward()
                optimizer.step()
            total += len(y) * torch.nn.utils.parameters_to_vector(weights).detach()
        torch.nn.utils.vector_to_parameters(total / sum(len(y) for _, y in cohort), weights)

    train([tuple(part[:1] for part in given["cohorts"][0][0])])
    start = time.perf_counter()
    for cohort in given["cohorts"]:
        train(cohort)
    return (time.perf_counter() - start) / len(given["cohorts"])


if __name__ == "__main__":
    task, path = sys.argv[1:]
    given = pickle.loads(Path(path).read_bytes())
    print(json.dumps({"outputs": outputs, "rounds": rounds}[task](given)))
