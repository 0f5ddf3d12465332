"""grpo.py [lora] [FAULT]: two steps of TRL's GRPOTrainer on a small pretrained model, with a fault or without."""

import sys
import tempfile

import pyarrow
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]


def shortness(completions, **_):
    return [-float(len(text)) for text in completions]


def plant(model, fault):
    if fault == "mask":
        # Only the trainer's pass has labels.
        call = model._call_impl
        model._call_impl = lambda **inputs: call(
            **inputs | ({"attention_mask": torch.ones_like(inputs["attention_mask"])} if "labels" in inputs else {})
        )
    elif fault == "positions":
        sampler = model.get_base_model() if hasattr(model, "get_base_model") else model
        update = sampler._update_model_kwargs_for_generation

        def skip_a_position(*args, **kwargs):
            inputs = update(*args, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] + 1}

        sampler._update_model_kwargs_for_generation = skip_a_position


def train(uses_lora, fault=None, steps=2):
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            shuffle_dataset=False,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=5,
            temperature=0.7,
            generation_kwargs={"temperature": 1.0} if fault == "temperature" else None,
            learning_rate=1e-4,
            model_init_kwargs={"dtype": "bfloat16"},
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            MODEL,
            shortness,
            settings,
            # With a fingerprint of its own, the table need not be pickled.
            Dataset(pyarrow.table({"prompt": PROMPTS * 2}), fingerprint="prompts"),
            peft_config=LoraConfig(r=4, task_type="CAUSAL_LM") if uses_lora else None,
        )
        plant(trainer.model, fault)
        trainer.train()


if __name__ == "__main__":
    train("lora" in sys.argv, next((word for word in sys.argv[1:] if word != "lora"), None))
