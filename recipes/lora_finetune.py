"""A LoRA fine-tune of attention, dense layers and experts. Copy this file and change the settings.

python lora_finetune.py --model MODEL --data train.jsonl
torchrun --nproc-per-node 8 lora_finetune.py --model MODEL --data train.jsonl
"""

import argparse

import moezoo

SETTINGS = {
    "lora.rank": 16,
    "lora.alpha": 32,
    "lora.targets": ["attention", "mlp", "experts"],
    "optimizer.lr": 2e-4,
    "train.epochs": 1,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", dest="model.name", required=True, help="a hub id or a folder")
    parser.add_argument("--data", dest="data.train", required=True, help="a data file, or a glob")
    parser.add_argument("--output", dest="output.dir", help="by default, a new folder in runs/")
    try:
        moezoo.finetune(moezoo.Recipe.load("lora", overrides=SETTINGS | vars(parser.parse_args())))
    except moezoo.MoezooError as error:
        parser.exit(2, f"error: {error}\n")
