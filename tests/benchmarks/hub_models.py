"""Unchanged pretrained models against a plain forward pass, and the time for DistilBERT.

    pip install timm transformers && python -m tests.benchmarks.hub_models

It downloads three models. The sentences come from templates, which also give their labels.
"""

import sys

import numpy as np
import timm
import torch
import transformers
from torch.utils.data import DataLoader

import hcnb
from tests.benchmarks.measuring import measured

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TARGET_SECONDS, TARGET_MB = 300, 2000
PARTS = ("the plot", "the acting", "the score", "the script", "its ending", "the camera work")
WORDS = (("dull", "clumsy", "thin", "overlong", "predictable"), ("moving", "sharp", "odd", "bold"))
OPENINGS = ("", "for all the talk about this director's return ,", "after a second viewing ,")


def sentences(count):
    """About as long as those of SST-2. The last clause decides."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        signs = rng.integers(2, size=rng.integers(1, 6))
        clauses = [f"{rng.choice(PARTS)} is {rng.choice(WORDS[sign])}" for sign in signs]
        yield f"{rng.choice(OPENINGS)} {' , but '.join(clauses)} .", int(signs[-1])


def text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2, use_kernels=False)
    items = [{**tokenizer(sentence), "label": label} for sentence, label in sentences(240)]
    loader = DataLoader(items, 16, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    with torch.no_grad():
        wrong = torch.cat([model(**batch).logits.argmax(1) != batch["labels"] for batch in loader])
    found, seconds, peak = measured(
        hcnb.certify, model, loader, loader, draws=1000, method="sampled"
    )
    print(f"{found}\n{np.mean([len(item['input_ids']) for item in items]):.0f} tokens a sentence")
    print(
        f"DistilBERT: {seconds:.0f} s, {peak:.0f} MB, slack {found.bounds.direct - found.error:.4f}"
    )
    return same("DistilBERT", found, wrong) and seconds < TARGET_SECONDS and peak < TARGET_MB


def images(name, model, as_data, logits_of):
    pixels = torch.randn(12, 3, 64, 64, generator=torch.manual_seed(0))
    with torch.no_grad():
        predicted = logits_of(model.eval()(pixels)).argmax(dim=1)
    labels = (predicted + (torch.arange(12) % 3 == 0)) % 1000
    data = as_data(pixels, labels)
    return same(
        name, hcnb.certify(model, data, data, draws=5, method="sampled"), predicted != labels
    )


def same(name, certificate, wrong):
    print(
        f"{name}: error {certificate.error:.4f}; a plain forward pass {wrong.double().mean():.4f}"
    )
    return certificate.error == wrong.double().mean()


def main():
    met = text()
    resnet = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", use_kernels=False
    )
    met &= images(
        "ResNet-50", resnet, lambda x, y: {"pixel_values": x, "labels": y}, lambda z: z.logits
    )
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    met &= images("timm's ResNet-18", resnet, lambda *pair: pair, lambda z: z)
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
