"""Trains a recommender, then finds each customer's ten best unseen items among 100,000."""

import argparse
import asyncio
import tempfile
from pathlib import Path

import numpy as np
from model import HISTORY, save, score_every_item, train
from shop import Shop

from hornbeam.engine import Engine, Options, Params, Result

TOP = 10
WIDTHS = (10, 15, 20, 40, 80)


async def recommend(engine: Engine, shop: Shop, seen: np.ndarray, width: int) -> Result:
    catalog = {"name": "items", "end": "none", "exclude": seen.tolist()}
    params = Params(
        beam_width=width, n=TOP, logits_processors=[{"name": "catalog", "args": catalog}]
    )
    return await engine.generate(shop.tokens[seen].ravel().tolist(), params)


def share_found(wanted: np.ndarray, found: np.ndarray) -> float:
    """Of [customers, n] items, the share that is in the same customer's row of `found`."""
    return (wanted[:, :, None] == found[:, None]).any(axis=2).mean()


async def main(steps: int, customers: int, folder: Path) -> None:
    shop = Shop()
    print(f"Training for {steps} steps...", flush=True)
    model = train(shop, steps)
    save(model, folder)

    histories, bought_next = np.hsplit(shop.histories(customers, HISTORY + 1), [HISTORY])
    print(f"Scoring all {len(shop.tokens):,} items for {customers} new customers...\n", flush=True)
    best = np.empty((customers, TOP), int)
    for customer, seen in enumerate(histories):
        scores = score_every_item(model, shop, seen)
        scores[seen] = -np.inf
        best[customer] = np.argsort(-scores)[:TOP]

    print(f"{'width':>10}  recall@{TOP}  proven  next item found")
    with Engine(str(folder), Options(dtype="float32", cache_tokens=65_536)) as engine:
        items = enumerate(shop.tokens.tolist())
        engine.catalogs.put("items", ({"id": item, "token_ids": ids} for item, ids in items))
        for width in WIDTHS:
            requests = (recommend(engine, shop, seen, width) for seen in histories)
            results = await asyncio.gather(*requests)
            found = np.array([[output.entry for output in result.outputs] for result in results])
            proven = np.mean([result.proven for result in results]) / TOP
            recall, hits = share_found(best, found), share_found(bought_next, found)
            print(f"{width:>10}  {recall:9.1%}  {proven:6.1%}  {hits:15.1%}")
    print(f"exhaustive  {share_found(bought_next, best):34.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--customers", type=int, default=200, help="to recommend to")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(arguments.steps, arguments.customers, Path(folder)))
