"""Every customer's best items, on all the machines of a Ray cluster.

It is the job of `hornbeam batch`, from Parquet with the columns user, item and time. Every machine
must see the recommender folder, the input and the output under the same paths.
"""

import argparse
import asyncio
from itertools import chain
from pathlib import Path

import pyarrow as pa
import ray

from hornbeam.engine import Engine, History, HornbeamError, Options, RankParams

COLUMNS = {"rank": pa.int64(), "score": pa.float64(), "proven": pa.bool_(), "error": pa.string()}


def history_of(rows: pa.Table) -> pa.Table:
    items = rows.sort_by("time")["item"].to_pylist()
    return pa.table({"user": rows["user"][:1], "history": [items]})


class Recommend:
    """Ray makes one of these for each worker, so each loads the model once."""

    def __init__(self, folder: str, n: int, threads: int) -> None:
        # Workers may share a machine, so none sizes its cache by the free memory.
        self._engine = Engine(folder, Options(threads=threads, cache_tokens=65_536))
        self._params = RankParams(n=n, exclude_history=True, skip_unknown=True)

    def __call__(self, customers: pa.Table) -> pa.Table:
        async def answer_all() -> list[list[dict]]:
            return await asyncio.gather(*map(self._rows, customers.to_pylist()))

        ids = {"id": customers["user"].type, "entry": customers["history"].type.value_type}
        rows = chain.from_iterable(asyncio.run(answer_all()))
        return pa.Table.from_pylist(list(rows), pa.schema(ids | COLUMNS))

    async def _rows(self, customer: dict) -> list[dict]:
        """A customer who cannot be answered gets a row with the cause, and the job goes on."""
        try:
            ranking = await self._engine.rank(History(customer["history"]), self._params)
        except HornbeamError as error:
            if error.code == "unavailable":
                raise
            return [{"id": customer["user"], "error": error.message}]
        return [
            {"id": customer["user"], "entry": found.entry, "score": found.score}
            | {"rank": rank, "proven": rank <= ranking.proven}
            for rank, found in enumerate(ranking.results, 1)
        ]


def main(folder: Path, source: str, target: str, n: int, workers: int, threads: int) -> None:
    interactions = ray.data.read_parquet(source).select_columns(["user", "item", "time"])
    customers = interactions.groupby("user").map_groups(history_of, batch_format="pyarrow")
    # The grouping ends first, and leaves its cores to the workers.
    customers.materialize().map_batches(
        Recommend,
        fn_constructor_args=(str(folder.resolve()), n, threads),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        batch_size=256,
        batch_format="pyarrow",
    ).write_parquet(target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from hornbeam pack")
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("target", help="a folder for Parquet files")
    parser.add_argument("--n", type=int, default=10, help="items for each customer")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    main(**vars(parser.parse_args()))
