import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (320, 16))]
arguments = TrainingArguments("output", use_cpu=True, num_train_epochs=1, disable_tqdm=True)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples)
loss = trainer.train().training_loss
if trainer.is_world_process_zero():
    print(f"result: {loss:.5f}")
