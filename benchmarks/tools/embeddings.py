"""Contrastive training with sentence-transformers."""

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
data = load_dataset("json", data_files="alpaca.json", split="train").select_columns(["instruction", "output"])
arguments = SentenceTransformerTrainingArguments("out", per_device_train_batch_size=64, bf16=True)
SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=MultipleNegativesRankingLoss(model)).train()
