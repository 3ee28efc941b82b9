"""Invents a shop, trains a recommender on its purchases, and saves what a real shop would have."""

import argparse
import csv
import json
from pathlib import Path

from model import HISTORY, save, train
from shop import TOKEN_NAMES, Shop


def main(folder: Path, steps: int, customers: int) -> None:
    shop = Shop()
    print(f"Training for {steps} steps...", flush=True)
    save(train(shop, steps), folder / "model")

    index = {item: [TOKEN_NAMES[token] for token in row] for item, row in enumerate(shop.tokens)}
    (folder / "index.json").write_text(json.dumps(index))
    histories = shop.histories(customers, HISTORY + 1).tolist()
    (folder / "inter.json").write_text(json.dumps(dict(enumerate(histories))))
    with (folder / "stock.csv").open("w", newline="") as file:
        rows = [(*row, *shop.describe(row[0])) for row in shop.stock()]
        csv.writer(file).writerows([("id", "price", "in_stock", "title", "category"), *rows])
    print(f"Wrote model/, index.json, inter.json and stock.csv to {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("shop"))
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--customers", type=int, default=2000, help="that the model has not seen")
    main(**vars(parser.parse_args()))
