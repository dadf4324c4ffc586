"""Under `transformers.Trainer`, accumulated micro-batches train as the reference model does on one batch."""

import pytest
import torch
import transformers

import moezoo
from tests import tiny


def collate(records):
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = ([torch.tensor(record[key]) for record in records] for key in ("input_ids", "labels"))
    mask = pad([torch.ones_like(row) for row in ids], True)
    return {"input_ids": pad(ids, True), "labels": pad(labels, True, -100), "attention_mask": mask}


def history(model, accumulation, tokenizer=None):
    arguments = transformers.TrainingArguments(
        f"out-{accumulation}",
        per_device_train_batch_size=6 // accumulation,
        gradient_accumulation_steps=accumulation,
        max_steps=2,
        learning_rate=1e-3,
        logging_steps=1,
        eval_strategy="steps",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    records = list(tiny.tokenized_records(6))
    trainer = transformers.Trainer(model, arguments, collate, records, records, processing_class=tokenizer)
    trainer.train()
    return [
        line[key] for line in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in line
    ]


def test_accumulation_gives_the_losses_and_gradients_of_one_batch(checkpoint):
    expected = history(tiny.peer(checkpoint()), 1)
    assert len(expected) == 6
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint())  # whose ids it writes to the config
    assert history(moezoo.from_pretrained(checkpoint()), 3, tokenizer) == pytest.approx(expected, rel=1e-4)
