"""grpo.py [lora] [FAULT]: two steps of TRL's GRPOTrainer on a small pretrained model, with a fault or without."""

import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived", "Two plus two"]


def shortness(completions, **_):
    return [-float(len(text)) for text in completions]


def plant(trainer, fault):
    """Each fault is in one of the two passes alone."""

    def change_inputs(_, args, inputs):
        is_sampling = inputs.get("past_key_values") is not None
        if fault == "mask" and not is_sampling:
            inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])
        if fault == "positions" and is_sampling and inputs["input_ids"].shape[1] == 1:
            inputs["position_ids"] = inputs["position_ids"] + 1
        return args, inputs

    if fault == "temperature":
        trainer.temperature = 1.0
    elif fault:
        wrapper = trainer.model
        model = wrapper.get_base_model() if hasattr(wrapper, "get_base_model") else wrapper
        for module in {wrapper, model}:
            module.register_forward_pre_hook(change_inputs, with_kwargs=True)


def train(uses_lora, fault=None, dtype="bfloat16"):
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            max_steps=2,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=8,
            temperature=0.7,
            learning_rate=1e-4,
            model_init_kwargs={"dtype": dtype},
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            MODEL,
            shortness,
            settings,
            Dataset.from_dict({"prompt": PROMPTS * 2}),
            peft_config=LoraConfig(r=4, task_type="CAUSAL_LM") if uses_lora else None,
        )
        plant(trainer, fault)
        trainer.train()


if __name__ == "__main__":
    train("lora" in sys.argv, next((word for word in sys.argv[1:] if word != "lora"), None))
