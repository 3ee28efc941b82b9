"""Measures recall from a callback of transformers' `Trainer`, which keeps the best checkpoint."""

from tempfile import TemporaryDirectory

from model import HISTORY, untrained
from shop import Shop
from transformers import Trainer, TrainerCallback, TrainingArguments

from hornbeam.engine import Engine, evaluate

shop, model = Shop(), untrained()
rows = shop.tokens[shop.histories(20_000, HISTORY + 1)].reshape(20_000, -1)
examples = [{"input_ids": row, "labels": row} for row in rows.tolist()]
cases = [{"history": h[:-1], "expected": h[-1]} for h in shop.histories(500, HISTORY + 1)]

engine = Engine(model)
engine.catalogs.put("items", dict(enumerate(shop.tokens.tolist())))


class Validation(TrainerCallback):
    def on_evaluate(self, args, state, control, model, metrics, **others):
        engine.update_weights(model)
        report = evaluate(engine, cases, k=[10], exclude_history=True)
        metrics["eval_recall"], proven = report.recall[10], report.proven[10]
        print(f"Step {state.global_step}: recall@10 {report.recall[10]:.3f}, {proven:.0%} proven")


with TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=300,
        learning_rate=1e-2,
        per_device_train_batch_size=64,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=100,
        save_steps=100,
        metric_for_best_model="recall",
        load_best_model_at_end=True,
    )
    data = {"train_dataset": examples[64:], "eval_dataset": examples[:64]}
    Trainer(model, arguments, **data, callbacks=[Validation]).train()
