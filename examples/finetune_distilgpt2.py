"""Fine-tune distilgpt2 with Hugging Face's Trainer and talweg's AdamW.

    pip install ".[torch]" transformers accelerate
    python examples/finetune_distilgpt2.py [--text FILE]

Without --text it trains on the language reference that ships with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from talweg.optim.huggingface import EvalWeightsCallback, for_trainer

MODEL_NAME = "distilbert/distilgpt2"
CONTEXT_LENGTH = 64
EVAL_SAMPLE_COUNT = 16


def main():
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 on a text.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="talweg-results/distilgpt2", help="the checkpoint directory")
    options = parser.parse_args()

    text = options.text.read_text("utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL_NAME)(text, verbose=False).input_ids)
    chunks = [chunk for chunk in tokens.split(CONTEXT_LENGTH) if len(chunk) == CONTEXT_LENGTH]
    samples = [{"input_ids": chunk, "labels": chunk} for chunk in chunks]
    if len(samples) <= EVAL_SAMPLE_COUNT:
        min_token_count = (EVAL_SAMPLE_COUNT + 1) * CONTEXT_LENGTH
        parser.error(f"--text must have at least {min_token_count} tokens, got {len(tokens)}")

    args = TrainingArguments(
        options.output,
        learning_rate=1e-4,
        weight_decay=0.01,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=10,
        report_to="none",
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL_NAME),
        args,
        train_dataset=samples[:-EVAL_SAMPLE_COUNT],
        eval_dataset=samples[-EVAL_SAMPLE_COUNT:],
        optimizer_cls_and_kwargs=for_trainer(args),
        callbacks=[EvalWeightsCallback()],
    )
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss: {initial_loss:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
    print(trainer.optimizer.optimizer.plan())


if __name__ == "__main__":
    main()
