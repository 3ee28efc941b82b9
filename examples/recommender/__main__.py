"""Trains a recommender, then finds each customer's ten best unseen items among 100,000."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from model import HISTORY, save, score_every_prefix, train
from shop import Shop

from hornbeam.engine import Engine, Options, RankParams

TOP = 10


def share_found(wanted: np.ndarray, found: np.ndarray) -> float:
    """Of [customers, n] items, the share that is in the same customer's row of `found`."""
    return (wanted[:, :, None] == found[:, None]).any(axis=2).mean()


def main(steps: int, customers: int, folder: Path) -> None:
    shop = Shop()
    print(f"Training for {steps} steps...", flush=True)
    model = train(shop, steps)
    save(model, folder)

    histories, bought_next = np.hsplit(shop.histories(customers, HISTORY + 1), [HISTORY])
    print(f"Scoring all {len(shop.tokens):,} items for {customers} new customers...\n", flush=True)
    best = np.empty((customers, TOP), int)
    for customer, seen in enumerate(histories):
        scores = score_every_prefix(model, shop, seen)[:, -1]
        scores[seen] = -np.inf
        best[customer] = np.argsort(-scores)[:TOP]

    with Engine(str(folder), Options(cache_tokens=65_536)) as engine:
        engine.catalogs.put("items", dict(enumerate(shop.tokens.tolist())))
        rankings = engine.rank_many(
            [shop.tokens[seen].ravel() for seen in histories],
            [RankParams(catalog="items", n=TOP, exclude=seen) for seen in histories],
        )
    found = np.array([[result.entry for result in ranking.results] for ranking in rankings])
    print(f"recall@{TOP}        {share_found(best, found):6.1%}")
    print(f"proven           {np.mean([ranking.proven for ranking in rankings]) / TOP:6.1%}")
    print(f"next item found  {share_found(bought_next, found):6.1%}")
    print(f"rows a customer  {np.mean([ranking.usage.rows for ranking in rankings]):6.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--customers", type=int, default=200, help="to recommend to")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.steps, arguments.customers, Path(folder))
